"""What a trained operator is for: fitting it to readings, optimising, and ranking its inputs."""
