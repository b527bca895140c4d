"""Language models: their checkpoints, their memory, and the settings of the engines that serve them."""
