// Let a micro-batch join the batch of the next run. Until that run, the model cannot be saved.
// A private step discards its micro-batches if this or a run fails.
pullback_status NAME_accumulate(NAME_model *model, const pullback_tensor *tensors, int count,
                                pullback_error *error);

// Drop the micro-batches that wait, and return their number.
int64_t NAME_discard(NAME_model *model);

// The loss, and the model's outputs. Both are in eval mode, and change nothing.
pullback_status NAME_evaluate(NAME_model *model, const pullback_tensor *tensors, int count,
                              pullback_error *error);
pullback_status NAME_predict(NAME_model *model, const pullback_tensor *tensors, int count,
                             pullback_error *error);

