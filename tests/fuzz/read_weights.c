// Loads each file on stdin into a live model, and then opens a new one from it. Both times it writes
// any message, and the weights of any model. Each of these follows its length, in eight bytes.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void put(const void *content, uint64_t length) {
    fwrite(&length, 8, 1, stdout);
    fwrite(content, 1, length, stdout);
}

static void answer(pullback_status status, const pullback_error *error, const model_model *model) {
    char *saved = malloc(model_saved_length());
    if (model && model_save_bytes(model, saved, model_saved_length(), NULL)) abort();
    if (status != PULLBACK_OK && status != PULLBACK_ERROR_FILE) abort();
    put(error->message, status ? strlen(error->message) : 0);
    put(saved, model ? model_saved_length() : 0);
    free(saved);
}

int main(void) {
    const int64_t largest = 2;
    model_model *live, *opened;
    pullback_error error;
    if (model_open(&live, "model.safetensors", &largest, 1, NULL)) abort();
    for (uint64_t length; fread(&length, 8, 1, stdin);) {
        // With not a byte to spare, so that the sanitizer sees any read beyond it.
        char *content = malloc(length);
        if (fread(content, 1, length, stdin) != length) abort();
        const pullback_status status = model_load_bytes(live, content, length, &error);
        answer(status, &error, live);
        if (!status && model_load(live, "model.safetensors", NULL)) abort();
        const pullback_status second = model_open_bytes(&opened, content, length, &largest, 1, &error);
        free(content);
        answer(second, &error, opened);
        model_close(opened);
    }
    model_close(live);
}
