"""Pan-tilt gimbals: an encoder and decoder for each protocol, and their transports."""
