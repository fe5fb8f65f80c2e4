"""A pretrained model, one set of trainable weights at a time."""
