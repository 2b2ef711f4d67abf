def training_stages(model):
    """The record of a model's training, as a checkpoint would hold it."""
    checkpoint = {}
    model.on_save_checkpoint(checkpoint)
    return checkpoint["batchwell_training"]["stages"]
