// Train on handwritten digits and then read some, with only libc and the library from export.py.
//
//     cc train.c -Ibuild -Lbuild -ldigits -Wl,-rpath,'$ORIGIN' -o build/train
//     build/train build/digits.data build/digits.safetensors build/trained.safetensors
//
// finetune_resnet18.py builds it against a ResNet's library, for larger images.

#define _POSIX_C_SOURCE 199309L  // for clock_gettime

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "digits.h"

#ifndef SIDE
#define CHANNELS 1
#define SIDE 8
#endif

enum { EXAMPLES = 1797, TRAINED = 1500, CLASSES = 10, BATCH = 32, EPOCHS = 3 };

static float images[EXAMPLES][CHANNELS * SIDE * SIDE];
static int64_t labels[EXAMPLES];
static double times[EPOCHS * (TRAINED / BATCH + 1)];
static pullback_error error;

static void require(pullback_status status) {
    if (status == PULLBACK_OK) return;
    fprintf(stderr, "train: %s\n", error.message);
    exit(1);
}

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static int ascending(const void *a, const void *b) {
    double gap = *(const double *)a - *(const double *)b;
    return (gap > 0) - (gap < 0);
}

static int read_digit(digits_model *model, float *image) {
    float scores[CLASSES];
    pullback_tensor tensors[] = {
        {"input", PULLBACK_FLOAT32, 4, {1, CHANNELS, SIDE, SIDE}, image},
        {"output", PULLBACK_FLOAT32, 2, {1, CLASSES}, scores},
    };
    require(digits_predict(model, tensors, 2, &error));
    int best = 0;
    for (int digit = 1; digit < CLASSES; digit++)
        if (scores[digit] > scores[best]) best = digit;
    return best;
}

int main(int count, char **arguments) {
    FILE *data = count == 4 ? fopen(arguments[1], "rb") : NULL;
    if (!data || !fread(images, sizeof images, 1, data) || !fread(labels, sizeof labels, 1, data)) {
        fprintf(stderr, "usage: train DATA WEIGHTS NEW_WEIGHTS\n");
        return 2;
    }
    fclose(data);

    digits_model *model;
    pullback_tensor rate;
    require(digits_open(&model, arguments[2], (int64_t[]){BATCH}, 0, &error));
    require(digits_find(model, "optimizer/group_0.lr", &rate, &error));

    int steps = 0;
    for (int epoch = 0; epoch < EPOCHS; epoch++) {
        for (int first = 0; first < TRAINED; first += BATCH) {
            int batch = TRAINED - first < BATCH ? TRAINED - first : BATCH;
            float loss;
            pullback_tensor tensors[] = {
                {"input", PULLBACK_FLOAT32, 4, {batch, CHANNELS, SIDE, SIDE}, images[first]},
                {"target", PULLBACK_INT64, 1, {batch}, &labels[first]},
                {"loss", PULLBACK_FLOAT32, 0, {0}, &loss},
            };
            double start = milliseconds();
            require(digits_run(model, tensors, 3, &error));
            times[steps++] = milliseconds() - start;
            if (steps % 10 == 0) printf("Step %d: loss %.6f\n", steps, loss);
        }
        *(double *)rate.data /= 2;
    }
    qsort(times, steps, sizeof *times, ascending);
    printf("Median step: %.1f ms\n", times[steps / 2]);

    int right = 0;
    for (int i = TRAINED; i < EXAMPLES; i++) right += read_digit(model, images[i]) == labels[i];
    printf("Read %d of %d new digits\n", right, EXAMPLES - TRAINED);

    require(digits_save(model, arguments[3], &error));
    digits_close(model);
}
