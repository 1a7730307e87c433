// Reading a safetensors file: a length, that much JSON, and the tensors' bytes.
//
// This takes only the JSON that the format allows, so it needs no recursion and no memory.
// Whatever the bytes are, it reads none beyond the end.

#include <stddef.h>
#include <stdint.h>
#include <string.h>

struct piece {
    const unsigned char *start;
    size_t length;
};

// A tensor in a file. Its texts still have their escapes.
struct entry {
    struct piece name, dtype;
    int rank;
    uint64_t shape[PULLBACK_MAX_RANK];  // of a higher rank, only the first axes
    uint64_t offsets[2];
};

struct reader {
    const unsigned char *at, *end;
};

static void skip_blanks(struct reader *json) {
    while (json->at < json->end && memchr(" \t\n\r", *json->at, 4)) json->at++;
}

// Each of the following returns whether it has found what it reads.
static int take(struct reader *json, const char *word) {
    skip_blanks(json);
    const size_t length = strlen(word);
    if ((size_t)(json->end - json->at) < length || memcmp(json->at, word, length)) return 0;
    json->at += length;
    return 1;
}

static int read_hexadecimal(struct reader *json, int digits, uint32_t *value) {
    for (*value = 0; digits--; json->at++) {
        if (json->at == json->end) return 0;
        const unsigned digit = *json->at - '0', letter = (*json->at | 0x20) - 'a';
        if (digit > 9 && letter > 5) return 0;
        *value = *value << 4 | (digit > 9 ? letter + 10 : digit);
    }
    return 1;
}

// What follows "\u": one unit of UTF-16, or a surrogate pair.
static int read_code_point(struct reader *json, uint32_t *code) {
    uint32_t low;
    if (!read_hexadecimal(json, 4, code) || *code >> 10 == 0x37) return 0;
    if (*code >> 10 != 0x36) return 1;
    if (json->end - json->at < 2 || memcmp(json->at, "\\u", 2)) return 0;
    json->at += 2;
    if (!read_hexadecimal(json, 4, &low) || low >> 10 != 0x37) return 0;
    *code = 0x10000 + ((*code & 0x3ff) << 10 | (low & 0x3ff));
    return 1;
}

// One byte of a string, or one escape. Returns its length in UTF-8, or 0.
static int read_character(struct reader *json, unsigned char bytes[4]) {
    static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    if (json->at == json->end || *json->at < ' ') return 0;
    if ((bytes[0] = *json->at++) != '\\') return 1;
    if (json->at == json->end) return 0;
    const unsigned char kind = *json->at++;
    const char *escape = memchr(escapes, kind, sizeof escapes - 1);
    if (escape) {
        bytes[0] = meanings[escape - escapes];
        return 1;
    }
    uint32_t code;
    if (kind != 'u' || !read_code_point(json, &code)) return 0;
    const int length = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (int i = length - 1; i; i--, code >>= 6) bytes[i] = 0x80 | (code & 0x3f);
    bytes[0] = length == 1 ? code : (0xf00u >> length | code) & 0xff;
    return length;
}

static int read_text(struct reader *json, struct piece *text) {
    unsigned char bytes[4];
    if (!take(json, "\"")) return 0;
    text->start = json->at;
    while (json->at == json->end || *json->at != '"')
        if (!read_character(json, bytes)) return 0;
    text->length = json->at++ - text->start;
    return 1;
}

static int text_is(struct piece text, const char *wanted) {
    struct reader json = {text.start, text.start + text.length};
    unsigned char bytes[4];
    for (int length; (length = read_character(&json, bytes));)
        for (int i = 0; i < length; i++)
            if (!*wanted || (unsigned char)*wanted++ != bytes[i]) return 0;
    return !*wanted;
}

static int read_natural(struct reader *json, uint64_t *value) {
    skip_blanks(json);
    const unsigned char *first = json->at;
    for (*value = 0; json->at < json->end && *json->at >= '0' && *json->at <= '9'; json->at++)
        *value = *value * 10 + (*json->at - '0');
    const ptrdiff_t digits = json->at - first;
    return digits == 1 || (digits > 1 && digits < 20 && *first != '0');
}

// It keeps the first `most` of a list, and counts all.
static int read_naturals(struct reader *json, uint64_t *values, int most, int *count) {
    *count = 0;
    if (!take(json, "[")) return 0;
    if (take(json, "]")) return 1;
    do {
        uint64_t value;
        if (!read_natural(json, &value)) return 0;
        if (*count < most) values[*count] = value;
        ++*count;
    } while (take(json, ","));
    return take(json, "]");
}

static int read_key(struct reader *json, struct piece *key) {
    return read_text(json, key) && take(json, ":");
}

// Some writers put null for none.
static int read_metadata(struct reader *json) {
    struct piece key, value;
    if (take(json, "null")) return 1;
    if (!take(json, "{")) return 0;
    if (take(json, "}")) return 1;
    do {
        if (!read_key(json, &key) || !read_text(json, &value)) return 0;
    } while (take(json, ","));
    return take(json, "}");
}

// Its three keys, in any order.
static int read_entry(struct reader *json, struct entry *x) {
    int offsets = 0;
    x->dtype.start = NULL, x->rank = -1;
    for (int i = 0; i < 3; i++) {
        struct piece key;
        if (!take(json, i ? "," : "{") || !read_key(json, &key)) return 0;
        if (text_is(key, "dtype")) {
            if (!read_text(json, &x->dtype)) return 0;
        } else if (text_is(key, "shape")) {
            if (!read_naturals(json, x->shape, PULLBACK_MAX_RANK, &x->rank)) return 0;
        } else if (!text_is(key, "data_offsets") || !read_naturals(json, x->offsets, 2, &offsets)) {
            return 0;
        }
    }
    return x->dtype.start && x->rank >= 0 && offsets == 2 && x->offsets[0] <= x->offsets[1] &&
           take(json, "}");
}

static uint64_t hashed(uint64_t offset) {
    for (int i = 0; i < 2; i++) offset *= 0x9e3779b97f4a7c15, offset ^= offset >> 32;
    return offset;
}

// Shows `visit` each tensor, with its bytes. Returns NULL, or what is wrong with the file.
static const char *read_safetensors(struct piece file, void *context,
                                    void (*visit)(void *, const struct entry *, struct piece)) {
    const char *const malformed = "expected a safetensors file, got a malformed or damaged header";
    uint64_t length = 0, end = 0, uncancelled = 0;
    if (file.length < 8) return "truncated";
    for (int i = 0; i < 8; i++) length |= (uint64_t)file.start[i] << 8 * i;
    if (length > 100000000) return "expected a safetensors file, got another kind";  // its limit
    if (length > file.length - 8) return "truncated";
    struct reader json = {file.start + 8, file.start + 8 + length};
    const struct piece data = {json.end, file.length - 8 - length};

    if (!take(&json, "{")) return malformed;
    for (int count = 0; !take(&json, "}"); count++) {
        struct entry x;
        if ((count && !take(&json, ",")) || !read_key(&json, &x.name)) return malformed;
        if (text_is(x.name, "__metadata__")) {
            if (!read_metadata(&json)) return malformed;
            continue;
        }
        if (!read_entry(&json, &x)) return malformed;
        if (x.offsets[1] > data.length) return "truncated";
        uncancelled += hashed(x.offsets[1]) - hashed(x.offsets[0]);
        if (x.offsets[1] > end) end = x.offsets[1];
        visit(context, &x, (struct piece){data.start + x.offsets[0], x.offsets[1] - x.offsets[0]});
    }
    skip_blanks(&json);
    if (json.at != json.end) return malformed;
    if (end != data.length) return "expected it to end after its last tensor";
    // Tensors lie end to end just if each start cancels an end, but for the first and the last.
    // Without the hash, a gap would make up for an overlap.
    return uncancelled == hashed(end) - hashed(0) ? NULL : "expected tensors that lie end to end";
}
