# followcam's settings. Every section may be left out, and a setting in a comment shows its default
# unless it says "for example". Angles are degrees, positive right and up. Paths are relative to
# this file. Write numbers as 20000 and 1.5, with no unit, and put passwords in 'single quotes'.

# A set of defaults, each of which this file can override. docs/framing.md lists them.
# profile: presenter        # for example; or visitor, or robot. Delete `class` below to use the profile's.

camera:
  # A device or its index, rpicam, jetson (rpicam:1 for a second sensor), an rtsp:// or http:// URL,
  # a GStreamer pipeline, a video or a directory of images. /dev/v4l/by-id/... survives replugging.
  source: /dev/video0
  hfov_deg: 62              # the lens's horizontal field of view, zoomed out
  # width: 640              # requested from a device; streams and files keep their own size and rate.
                            # It is 1920 for a presenter, a visitor, a crop or output.publish.
  # height: 480             # for example; by default it follows from the width
  # fps: 30
  # rotate: 0               # clockwise: 0, 90, 180 or 270
  # mirror: false           # left to right
  # flip: false             # top to bottom
  # exposure: short         # limits motion blur; or long, for less noise in dim light
  # focus: auto             # for example; or far. By default far on a Pi's camera, and unchanged on USB
  # tls_verify: true        # false accepts any certificate from an rtsps:// or https:// camera

target:
  class: person             # or several: [cat, dog]. With no class and no box, it waits for a tap.
  # box: [280, 120, 80, 240]  # for example: x, y, w, h in pixels of the first frame
  # identity: anna.json     # for example, instead of box: only the subject of this `enroll` file
  # choose: auto            # whom a camera operator would film; or largest, central, or surest (highest detection score)
  # zone: [0, 0, 1, 1]      # acquire only subjects centred in it: x, y, w, h as fractions
  # moving_only: false      # acquire only subjects that move,
  # parked_s: 15            # and release one that is stationary this long, unless it is a resting animal
  # give_up_s: 1.8          # acquire a new subject after a loss this long, or never. If unset, a
                            # subject that you chose by box or tap is never released.
  # return_s: 20            # switch back to the previous subject if they return within this time
  # look_every_s: 1.5       # for example: run the detector this often, even with no drift

framing:
  # shot: auto              # or full, waist or close, which zoom
  # group: false            # a named shot includes someone who stays beside the subject
  # x: 0.5                  # the subject's position setpoint, as fractions of the image
  # y: 0.5
  # dead_zone: 0.05         # the error allowed in each direction before the view moves; 0 for none.
                            # It is 0.1 for a named shot, and with the digital head; 0.2 across for a person there.
  # tightness: 0.7          # from 0, smooth, to 1, responsive
  # head_room: 0.12         # keep this fraction of the image above a person; if set, above any class
  # lead_room: 0            # leave this much more of the image ahead of a moving subject
  # size: 0.5               # for example: zoom to keep the box this fraction of the image height

# Named positions and regions, in the pan and tilt that the status reports. These are examples.
# presets:
#   lectern: {pan_deg: -20, tilt_deg: 2, zoom: 2.5}
# zones:
#   stage: {kind: take, pan_deg: [-40, 40]}
#   audience: {kind: never, tilt_deg: [-90, -12]}
#   lectern: {kind: fixed, pan_deg: [-24, -16], preset: lectern}

# If omitted, followcam only tracks. docs/heads.md has each protocol's wiring, defaults and options.
# gimbal:
#   protocol: pelco-d       # for example; digital needs no motors, and no other setting here
#   port: /dev/ttyUSB0      # for example; or /dev/serial/by-id/..., udp://, tcp://, http://
                            # or a pyserial URL
#   baud: 9600              # this and the next three default by protocol
#   command_hz: 15
#   pan_limits_deg: [-150, 150]   # from the head's zero or, with no position feedback, its start position
#   tilt_limits_deg: [-40, 40]    # [0, 0] for a head that only pans
#   endless_pan: false      # a speed head with a slip ring
#   moving_base: false      # true on a robot, a vehicle or a drone
#   max_speed_deg_s: 120
#   invert_pan: false       # used only until calibration, which measures the directions
#   invert_tilt: false
#   options: {address: 1}

# What the stream and the recordings show, with a head of any kind. See docs/output.md.
# output:
#   size: [1280, 720]       # for example; by default the image's aspect ratio, up to 1080p, or 720p for a crop
#   max_enlargement: 2      # of the digital head's crop
#   margin: 0               # with motors: keep this fraction at each edge, to crop out pointing error
#   publish: rtsp://localhost:8554/stage   # for example; or rtmp://, srt://, /dev/video50, or a list
#   bitrate_kbps: 4000      # for example; by default it follows from the size
#   audio: hw:1             # for example: an ALSA device, or camera for its stream's own audio.
                            # With none, RTMP gets a silent track.
#   audio_delay_s: 0        # delay the audio, to match a camera with video latency
#   audio_codec: aac        # or opus, for WebRTC

# When the subject is lost:
# loss:
#   coast_s: 0.4            # keep moving this long,
#   hold_s: 4               # then wait,
#   search_s: 20            # then, if calibrated, scan outward from the last heading,
#   pause_s: 1.5            # stopping this long at each position,
#   go_home: true           # then go home.
#   searches: 3             # It searches again after 20 s at home, then 40 s, up to this many times.
#   home_deg: [0, 0]        # pan and tilt; "set home" overrides it
#   preset: wide            # for example: wait at this preset instead of home, also at startup
#   watch_exit_s: 300       # for this long after losing a person, motors turn from home just enough to see where they left

# tracker:
#   preset: default         # or paper: Liu et al.'s loop, with no re-identification. See docs/tracker.md.

# detector:
#   enabled: true
#   model: yolov4-tiny
#   runtime: onnx           # for example; or tflite. By default onnx, if it works here
#   precision: int8         # or float, which is the default on a GPU
#   threads: 3              # for example; by default one fewer than the cores, and at most 3

# web:
#   enabled: true
#   host: 127.0.0.1
#   port: 8470
#   token: 'a-long-random-string'   # for example; by default one is generated and stored in state_dir

# Needs the mqtt extra. Off if omitted.
# mqtt:
#   host: localhost
#   port: 1883
#   name: camera            # topics are under followcam/NAME/
#   username: followcam     # for example
#   password: 'secret'      # for example
#   tls: false
#   home_assistant: true
#   snapshot_every_s: 5     # for example, to publish a live image. By default, only a visit's is.

# record:
#   video: off              # or following, for a clip of each visit; or always, for segments too
#   run_log: false          # for `followcam replay`
#   segment_s: 60
#   quota_mb: 2000

# visits:
#   webhook: http://localhost:8123/api/webhook/cat   # for example: notified of each start and end

# The calibration, keyframes, token and recordings. Each camera needs its own.
# By default, ~/.local/state/followcam.
# state_dir: /var/lib/followcam
