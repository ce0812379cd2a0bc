"""Reading images from their sources, and dividing them into splits, tasks, partitions and batches."""
