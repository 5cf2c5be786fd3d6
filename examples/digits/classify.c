/* Classifies handwritten digits with a plan:  classify digits.plan IMAGE.pgm... */
#include <kiln/kiln.h>

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { SIDE = 8, CLASSES = 10, TIMED_RUNS = 1000 };

static kiln_error error;

static void check(kiln_status status) {
    if (status == KILN_OK) return;
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

static int read_image(const char *path, float *pixels) {
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    float full_ink;
    int count = 0;
    if (fscanf(file, "P2 8 8 %f", &full_ink) == 1)
        while (count < SIDE * SIDE && fscanf(file, "%f", &pixels[count]) == 1)
            pixels[count++] /= full_ink;
    fclose(file);
    return count == SIDE * SIDE;
}

static double microseconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: classify PLAN IMAGE.pgm...\n");
        return 2;
    }
    kiln_engine *engine;
    kiln_context *context;
    check(kiln_engine_load(argv[1], NULL, &engine, &error));
    check(kiln_context_create(engine, &context, &error));

    float pixels[SIDE * SIDE], probabilities[CLASSES];
    kiln_tensor image = {KILN_FLOAT32, 4, {1, 1, SIDE, SIDE}, pixels, KILN_MEMORY_HOST};
    check(kiln_context_set_input(context, "image", &image, &error));
    check(kiln_context_set_output(context, "probabilities", probabilities, sizeof probabilities,
                                  KILN_MEMORY_HOST, &error));

    for (int i = 2; i < argc; i++) {
        if (!read_image(argv[i], pixels)) {
            fprintf(stderr, "cannot read %s as a plain 8x8 PGM image\n", argv[i]);
            return 1;
        }
        check(kiln_context_run(context, &error));
        int best = 0;
        for (int digit = 1; digit < CLASSES; digit++)
            if (probabilities[digit] > probabilities[best]) best = digit;
        printf("%s is a %d (%.1f%%)\n", argv[i], best, 100 * probabilities[best]);
    }

    double start = microseconds();
    for (int i = 0; i < TIMED_RUNS; i++) check(kiln_context_run(context, &error));
    printf("Device: %s (%s)\n", kiln_engine_device(engine), kiln_engine_device_name(engine));
    printf("Latency: %.1f us an image, from host memory and back\n",
           (microseconds() - start) / TIMED_RUNS);

    kiln_context_release(context);
    kiln_engine_release(engine);
    return 0;
}
