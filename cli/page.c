/* kiln inspect --html: the files in page/, around the engine's description and profile. */
#include "kiln/inspect.h"
#include "profile.h"

#include <stdlib.h>

#define EMBED(name, path)                                                                          \
    extern const char name[];                                                                      \
    __asm__(".pushsection .rodata\n" #name ": .incbin \"" path "\"\n.byte 0\n.popsection")
EMBED(cli_page_markup, "page/page.html");
EMBED(cli_page_script, "page/page.js");

static bool has_products_in(const cli_profile *profile, kiln_dtype dtype) {
    for (size_t i = 0; i < profile->count; i++)
        if (kiln_engine_kernel(profile->engine, i)->precision == dtype &&
            profile->costs[i].flops > profile->costs[i].bytes)
            return true;
    return false;
}

/* A roof that cannot be measured, as when NVRTC is missing, is left out. */
static void write_roofs(FILE *file, const cli_profile *profile) {
    static const kiln_dtype types[] = {KILN_FLOAT32, KILN_FLOAT16, KILN_BFLOAT16, KILN_INT8,
                                       KILN_FLOAT8_E4M3};
    kiln_error error;
    double rate;
    if (kiln_measure_peak_bytes(profile->engine, &rate, &error)) {
        cli_warn("the page has no roofline: %s", error.message);
        fputs("null", file);
        return;
    }
    fprintf(file, "{\"bytes\": %g", rate);
    for (size_t i = 0; i < CLI_COUNT(types); i++)
        if (has_products_in(profile, types[i]) &&
            !kiln_measure_peak_flops(profile->engine, types[i], &rate, NULL))
            fprintf(file, ", \"%s\": %g", kiln_dtype_name(types[i]), rate);
    fputc('}', file);
}

static char *page_data(const char *title, const cli_profile *profile) {
    const char *description;
    CLI_CALL(kiln_engine_describe, profile->engine, &description);
    char *json;
    size_t size;
    FILE *file = open_memstream(&json, &size);
    if (!file) cli_fail("out of memory");
    fputs("{\"title\": ", file);
    cli_json_string(file, title);
    fprintf(file, ", \"engine\": %s, \"profile\": ", description);
    cli_write_profile(file, profile);
    fputs(", \"roofs\": ", file);
    write_roofs(file, profile);
    fputc('}', file);
    if (fclose(file) != 0) cli_fail("out of memory");
    return json;
}

void cli_write_page(FILE *file, const char *title, const cli_profile *profile) {
    char *json = page_data(title, profile);
    fprintf(file, "%s<script type=\"application/json\" id=\"data\">", cli_page_markup);
    /* In JSON a '<' can only be inside a string, where this escape keeps it from ending the
     * element. */
    for (const char *at = json; *at; at++) *at == '<' ? fputs("\\u003c", file) : fputc(*at, file);
    fprintf(file, "</script>\n<script>\n%s</script>\n", cli_page_script);
    free(json);
}
