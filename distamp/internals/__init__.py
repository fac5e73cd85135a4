"""Every use of a private name of Keras, TensorFlow or Horovod, and every patch. `versions` guards them all."""
