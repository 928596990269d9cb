from firmware_app.cli.main import main

main(prog_name="followcam")
