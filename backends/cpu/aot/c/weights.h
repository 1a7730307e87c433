// Weights files: finding the model's tensors in any, and the checksum of our own.

// The header of a file that we wrote starts so, and goes on with the CRC-32 of all that follows
// those 8 digits. No writer of JSON spaces its colons like this. So if another tool has written the
// file again, its stale checksum no longer counts. runtime/tensor_files.py does the same.
#define SEAL "{\"__metadata__\":{\"pullback.crc32\": \""
enum { DIGITS_AT = 8 + sizeof SEAL - 1, SEALED_AT = DIGITS_AT + 8, PIECES = 3 + STORED };

// zlib's, eight bytes at a time. Row k of the table is for a byte that k others follow.
static uint32_t crc32_of(const struct piece *pieces, int count) {
    uint32_t table[8][256], crc = ~0u;
    for (int byte = 0; byte < 256; byte++) {
        uint32_t rest = byte;
        for (int bits = 1; bits <= 64; bits++) {
            rest = rest >> 1 ^ (rest & 1 ? 0xedb88320 : 0);
            if (bits % 8 == 0) table[bits / 8 - 1][byte] = rest;
        }
    }
    for (int i = 0; i < count; i++) {
        const unsigned char *at = pieces[i].start, *end = at + pieces[i].length;
        for (uint64_t word; end - at >= 8; at += 8) {
            memcpy(&word, at, 8);
            word ^= crc, crc = 0;
#pragma GCC unroll 8
            for (int k = 0; k < 8; k++) crc ^= table[7 - k][word >> 8 * k & 0xff];
        }
        while (at < end) crc = crc >> 8 ^ table[0][(crc ^ *at++) & 0xff];
    }
    return ~crc;
}

static int is_damaged(struct piece file) {
    if (file.length < SEALED_AT || memcmp(file.start + 8, SEAL, sizeof SEAL - 1)) return 0;
    struct reader digits = {file.start + DIGITS_AT, file.start + SEALED_AT};
    const struct piece sealed = {file.start + SEALED_AT, file.length - SEALED_AT};
    uint32_t stated;
    return !read_hexadecimal(&digits, 8, &stated) || stated != crc32_of(&sealed, 1);
}

// The file to save. `digits` must last as long as the pieces do.
static void cut_file(const NAME_model *model, struct piece pieces[PIECES], char digits[9]) {
    const unsigned char *header = (const unsigned char *)file_header;
    pieces[0] = (struct piece){header, DIGITS_AT};
    pieces[1] = (struct piece){(unsigned char *)digits, 8};
    pieces[2] = (struct piece){header + SEALED_AT, sizeof file_header - 1 - SEALED_AT};
    for (int i = 0; i < STORED; i++)
        pieces[3 + i] = (struct piece){model->tensors[i].data, bytes_of(&model->tensors[i])};
    snprintf(digits, 9, "%08" PRIx32, crc32_of(pieces + 2, PIECES - 2));
}

struct search {
    const unsigned char *found[KEYS + 1];  // for each of `keys`, its bytes in the file
    int next;                              // our own files list them in order
    int wants_all;                         // or else only the model's state_dict
    char fault[sizeof(pullback_error)];
};

static int fits(const struct entry *entry, struct piece bytes, const struct port *port) {
    const pullback_tensor *x = &port->tensor;
    if (!text_is(entry->dtype, dtypes[x->dtype].code) || (uint64_t)bytes_of(x) != bytes.length)
        return 0;
    // The first release kept a private step's seed in a scalar.
    if (!entry->rank && !strcmp(x->name, "privacy/key")) return 1;
    if (entry->rank != x->rank) return 0;
    for (int axis = 0; axis < x->rank; axis++)
        if (entry->shape[axis] != (uint64_t)x->shape[axis]) return 0;
    return 1;
}

static int is_wanted(const struct search *search, int port) {
    return search->wants_all || ports[port].is_in_state_dict;
}

static void note_tensor(void *context, const struct entry *entry, struct piece bytes) {
    struct search *search = context;
    int i = search->next;
    if (i == KEYS || !text_is(entry->name, keys[i].text))
        for (i = 0; i < KEYS && !text_is(entry->name, keys[i].text);) i++;
    if (i == KEYS || !is_wanted(search, keys[i].port)) return;
    const struct port *port = &ports[keys[i].port];
    if (search->found[i]) {
        snprintf(search->fault, sizeof search->fault, "expected one %s, got two", keys[i].text);
    } else if (!fits(entry, bytes, port)) {
        const char *dtype = "unknown";
        for (int code = 1; code < DTYPES; code++)
            if (text_is(entry->dtype, dtypes[code].code)) dtype = dtypes[code].name;
        char shape[SHAPE_TEXT];
        snprintf(search->fault, sizeof search->fault, "%s: expected %s, got %s[%s] in %zu bytes",
                 keys[i].text, port->text, dtype,
                 shape_text(shape, entry->rank, (const int64_t *)entry->shape), bytes.length);
    }
    search->found[i] = bytes.start, search->next = i + 1;
}

// Returns NULL, with the bytes of each wanted port in `found`, or else what is wrong.
static const char *search_file(struct search *search, struct piece file) {
    const char *fault = read_safetensors(file, search, note_tensor);
    if (fault) return fault;
    if (is_damaged(file))
        return "damaged: it does not match its checksum. If you have edited it in place, write it "
               "again with a safetensors library";
    if (*search->fault) return search->fault;
    // The further keys are those of tied weights, of which a file may have any. As in torch, the
    // last counts.
    for (int i = STORED; i < KEYS; i++)
        if (search->found[i]) search->found[keys[i].port] = search->found[i];
    int missing = -1;
    for (int i = 0; i < STORED; i++)
        if (!search->found[i] && is_wanted(search, i) && (missing < 0 || ports[i].is_in_state_dict))
            missing = i;
    if (missing < 0) return NULL;
    const char *advice = ". It has all of the state_dict: to take that alone, open the weights "
                         "that came with the library, and pass this file to NAME_load";
    snprintf(search->fault, sizeof search->fault, "expected a tensor %s, got none%s",
             ports[missing].tensor.name, ports[missing].is_in_state_dict ? "" : advice);
    return search->fault;
}

// All that is wanted, or nothing. `label` is what messages call the file.
static pullback_status read_weights(NAME_model *model, struct piece file, const char *label,
                                    int wants_all, pullback_error *error) {
    struct search *search = calloc(1, sizeof *search);
    if (!search) return fail(error, PULLBACK_ERROR_SYSTEM, "cannot allocate a list of tensors");
    search->wants_all = wants_all;
    const char *fault = search_file(search, file);
    if (fault) fail(error, PULLBACK_ERROR_FILE, "%s: %s", label, fault);
    for (int i = 0; i < STORED && !fault; i++)
        if (search->found[i])
            memcpy(model->tensors[i].data, search->found[i], bytes_of(&model->tensors[i]));
    free(search);
    return fault ? PULLBACK_ERROR_FILE : PULLBACK_OK;
}
