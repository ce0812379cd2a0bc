"""Image sources, tasks, partitions and batched augmentation. Internal."""
