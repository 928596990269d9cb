"""Frame-to-frame camera rotation from the motion of the background."""
