"""distamp for programs that keep their own `model.fit` or loop."""
