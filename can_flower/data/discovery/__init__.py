"""Finding which files of a folder are which class's training or test images."""
