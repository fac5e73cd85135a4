"""One run: its clock, checkpoints, logs, evaluation and stopping. It knows nothing of gradients."""
