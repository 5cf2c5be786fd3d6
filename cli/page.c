/* kiln inspect --html: the files in page/, around the engine's description and profile. */
#include "page.h"
#include "kiln/inspect.h"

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

static void write_plan(FILE *file, const char *title, const cli_profile *profile) {
    const char *description;
    CLI_CALL(kiln_engine_describe, profile->engine, &description);
    fputs("{\"title\": ", file);
    cli_json_string(file, title);
    fputs(", \"engine\": ", file);
    /* In JSON a '<' can only be inside a string, where this escape keeps it from ending the
     * element. */
    for (const char *at = description; *at; at++)
        *at == '<' ? fputs("\\u003c", file) : fputc(*at, file);
    fputs(", \"profile\": ", file);
    cli_write_profile(file, profile);
    fputs(", \"roofs\": ", file);
    write_roofs(file, profile);
    fputc('}', file);
}

void cli_write_page(FILE *file, const cli_page_plan *plans, size_t count, kiln_network *model,
                    const char *model_path) {
    fprintf(file, "%s<script type=\"application/json\" id=\"data\">{\"plans\": [",
            cli_page_files[0].text);
    for (size_t i = 0; i < count; i++) {
        if (i) fputs(", ", file);
        write_plan(file, cli_file_name(plans[i].path), &plans[i].profile);
    }
    fputs("], \"model\": ", file);
    if (model)
        cli_write_model(file, model, model_path);
    else
        fputs("null", file);
    fputs("}</script>\n<script>\n", file);
    for (const cli_page_file *script = cli_page_files + 1; script->name; script++)
        fputs(script->text, file);
    fputs("</script>\n", file);
}
