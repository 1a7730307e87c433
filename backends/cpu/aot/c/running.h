// One call of one stage: its arguments are checked, it runs, and its reports are read.

static pullback_status refuse_type(int port, const pullback_tensor *x, pullback_error *error) {
    char shape[SHAPE_TEXT];
    return REFUSE("%s: expected %s, got %s[%s]", x->name, ports[port].text,
                  dtypes[(unsigned)x->dtype < DTYPES ? x->dtype : 0].name,
                  shape_text(shape, x->rank, x->shape));
}

// Find the tensor for each of the caller's ports.
static pullback_status match(NAME_model *model, const struct stage *stage,
                             const pullback_tensor *tensors, int count, pullback_error *error) {
    const pullback_tensor **given = model->given;
    for (int i = stage->first; i < stage->end; i++) given[i] = NULL;
    for (const pullback_tensor *x = tensors; x < tensors + max(count, 0); x++) {
        const char *name = x->name ? x->name : "NULL";
        int i = stage->first;
        while (i < stage->end && (!is_callers(i) || given[i] || strcmp(name, ports[i].tensor.name)))
            i++;
        if (i == stage->end || !x->name)
            return REFUSE("expected one each of %s; got %s", stage->names, name);
        if (x->dtype != ports[i].tensor.dtype || x->rank != ports[i].tensor.rank)
            return refuse_type(i, x, error);
        given[i] = x;
    }
    for (int i = stage->first; i < stage->end; i++)
        if (is_callers(i) && !given[i])
            return REFUSE("expected one each of %s; got no %s", stage->names, ports[i].tensor.name);
    return PULLBACK_OK;
}

// Read the named sizes, and check all shapes against them.
static pullback_status bind_sizes(NAME_model *model, const struct stage *stage, int64_t *bound,
                                  pullback_error *error) {
    const pullback_tensor **given = model->given;
    const int64_t *limits = model->limits[stage - stages];
    for (int i = 0; i < stage->size_count; i++) {
        const struct size *size = &stage->sizes[i];
        bound[i] = given[size->port]->shape[size->axis];
        if (bound[i] < size->least || bound[i] > limits[i])
            return REFUSE("expected the size %s to be from %" PRId64 " to %" PRId64 ", got %" PRId64,
                          size->name, size->least, limits[i], bound[i]);
    }
    bound[stage->size_count] = limits[stage->size_count];
    stage->set_shapes(model->tensors, bound);
    for (int i = stage->first; i < stage->end; i++)
        for (int axis = 0; given[i] && axis < given[i]->rank; axis++)
            if (given[i]->shape[axis] != model->tensors[i].shape[axis] || given[i]->shape[axis] < 0)
                return refuse_type(i, given[i], error);
    return PULLBACK_OK;
}

static int overlap(const void *a, int64_t a_bytes, const void *b, int64_t b_bytes) {
    uint64_t x = (uintptr_t)a, y = (uintptr_t)b;
    return a_bytes && b_bytes && x < y + b_bytes && y < x + a_bytes;
}

static pullback_status place(NAME_model *model, const struct stage *stage, pullback_error *error) {
    const pullback_tensor **given = model->given;
    for (int i = stage->first; i < stage->end; i++) {
        const pullback_tensor *x = given[i];
        if (!x) continue;
        if (bytes_of(x) && (!x->data || (uintptr_t)x->data % dtypes[x->dtype].bytes))
            return REFUSE("%s: expected an address aligned to an element, got %p", x->name, x->data);
        if (overlap(x->data, bytes_of(x), aligned(model->memory), model->own_bytes))
            return REFUSE("%s: expected memory of its own, got some of the model's", x->name);
        for (int j = stage->first; j < i && ports[i].role == OUTPUT; j++)
            if (given[j] && overlap(x->data, bytes_of(x), given[j]->data, bytes_of(given[j])))
                return REFUSE("%s: expected memory of its own, got %s's", x->name, given[j]->name);
        model->tensors[i].data = x->data;
    }
    return PULLBACK_OK;
}

// Nothing tells when the caller writes through a pointer from NAME_find, so each run looks.
static void notice_writes(NAME_model *model, int preparation) {
    for (int i = 0; i < STORED; i++) {
        const pullback_tensor *x = &model->tensors[i];
        if (!model->seen[i] || !(ports[i].preparations >> preparation & 1)) continue;
        if (!memcmp(model->seen[i], x->data, bytes_of(x))) continue;
        memcpy(model->seen[i], x->data, bytes_of(x));
        spoil(model, ports[i].preparations);
    }
}

static pullback_status launch(NAME_model *model, const struct stage *stage, const int64_t *bound,
                              pullback_error *error) {
    for (int i = 0; i < stage->argument_count; i++) {
        const int port = stage->arguments[i];
        const pullback_tensor *x = &model->tensors[port];
        const char *fault = ports[port].role == SECRET ? draw_secret(x->data, bytes_of(x)) : NULL;
        if (fault) return fail(error, PULLBACK_ERROR_SYSTEM, "cannot draw a key: %s", fault);
        model->addresses[i] = x->data;
    }
    if (stage->preparation >= 0) {
        notice_writes(model, stage->preparation);
        model->addresses[stage->argument_count] = model->prepared[stage->preparation];
    }
    char *workspace = aligned(model->workspace);
    stage->prepare(workspace, bound, model->addresses);
    if (stage->is_parallel) run_on_pool(&model->pool, stage->run, workspace);
    else stage->run(workspace);
    if (stage->preparation >= 0) *model->prepared[stage->preparation] = 1;
    for (int i = STORED; i < HELD; i++)
        if (ports[i].role == SECRET) memset(model->tensors[i].data, 0, bytes_of(&model->tensors[i]));
    return PULLBACK_OK;
}

static pullback_status conclude(NAME_model *model, const struct stage *stage,
                                pullback_error *error) {
    for (int i = stage->first; i < stage->end; i++) {
        if (ports[i].role != REPORT) continue;
        int64_t position = *(int64_t *)model->tensors[i++].data;
        if (position >= 0)
            return fail(error, PULLBACK_ERROR_DATA, "%s, got %.15g at element %" PRId64,
                        ports[i].text, value_of(&model->tensors[i]), position);
    }
    for (int i = 0; i < stage->argument_count; i++) {
        const int port = stage->arguments[i];
        if (ports[port].role == FIRST) *(uint8_t *)model->tensors[port].data = 0;
        if (ports[port].role == KEY) *(uint64_t *)model->tensors[port].data += 1;
    }
    return PULLBACK_OK;
}

static pullback_status call(NAME_model *model, int number, const pullback_tensor *tensors,
                            int count, pullback_error *error) {
    if (!model || !tensors) return REFUSE("expected a model and its tensors, got NULL");
    const struct stage *stage = &stages[number];
    if (stage->absence) return fail(error, PULLBACK_ERROR_UNSUPPORTED, "%s", stage->absence);
    int64_t bound[MOST_SIZES + 1];
    pullback_status status;
    if ((status = match(model, stage, tensors, count, error)) ||
        (status = bind_sizes(model, stage, bound, error)) ||
        (status = place(model, stage, error)) || (status = launch(model, stage, bound, error)))
        return status;
    return conclude(model, stage, error);
}
