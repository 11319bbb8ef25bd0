format: 1
cameras:
- name: hall
  source: ['*']
  lens:
    model: equidistant
    size: [640, 640]
    centre: [319.9999999999998, 320.0]
    focal: [194.24817789516325, 194.24817789516325]
    skew: [0.0, 0.0]
    fov: 188.70000000000002
  pose:
    yaw: -2.256519
    pitch: 80.189323
    roll: -2.289972
    position: [0.0, 0.0, 3.0]
  approximate: true
