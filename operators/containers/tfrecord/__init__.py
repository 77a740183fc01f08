"""TFRecord files and their messages, read without TensorFlow."""
