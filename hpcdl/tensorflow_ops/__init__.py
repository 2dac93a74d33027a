"""The collectives and the reduction of gradients as TensorFlow ops, for TensorFlow and Keras."""
