"""Video and audio output: encoding, publishing and recording."""
