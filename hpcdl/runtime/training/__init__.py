"""What training needs in every framework: gradients, checkpoints and preemption."""
