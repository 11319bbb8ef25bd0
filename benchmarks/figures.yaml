# The commands for docs/figures.md, by group and section. run.py runs each section in its own
# directory. A line starts with a script, a module or the peer's interpreter.
short:
  warped:
    - make_warped.py {shared}/data/photos data
  peer:
    - make_peer.py environment
  accuracy:
    - clips.py {shared}
  large-model:
    - clips.py {shared} model=overhead-large
  frame-speed:
    - frame_speed.py {shared}/data/cameras/track-ne.jpg overhead:upright overhead-large:upright
    - frame_speed.py {real}/frames/ytb_000001.jpg road road:upright
  other-models:
    - clips.py {shared} model=yolox-nano
    - clips.py {shared} model={shared}/models/yolo11n_int8_openvino_model
    - clips.py {shared} model={shared}/models/yolo11n_int8_openvino_model view=raw
    - clips.py {shared} model={shared}/models/yolov8n_int8.onnx
    - clips.py {shared} model={shared}/models/yolov8n_int8.onnx view=raw
  calibration:
    - cameras.py {shared}
    - calibration.py {shared}
  tracking:
    - tracking.py {shared} people
    - tracking.py {shared} counts --model yolox-nano
    - tracking.py {shared} video
    - tracking_speed.py 200
    - footprints.py
  audit:
    - audit_coverage.py
  reports:
    - recount.py month
    - history.py year
  bays:
    - "{shared}/tools/score_bays.py {shared}/data/parking/valid rig ."
    - barreleye detect {shared}/data/parking/valid/*.jpg --rig rig.yaml --conf 0.02 --no-media -o images
    - "{shared}/tools/score_bays.py {shared}/data/parking/valid score images/detections.jsonl"
  rendered-bays:
    - recipes.scenes.assets {shared}/data assets
    - bays.py assets scenes
  race:
    - "{peer} {shared}/tools/restore_yolo11n.py ."
    - race.py {peer} yolo11n.pt {clips}/roundabout-*.mp4 {clips}/track-*.mp4 {clips}/roundabout-ne.mp4@15 --rounds 1 --baseline-once
  motion:
    - motion.py {shared}
    - motion.py {shared} --conditions clear motion=false fps=1000
  live:
    - serve_soak.py --minutes 1 --cameras 6 {clips}/roundabout-*.mp4
    - serve_soak.py --minutes 1 --cameras 6 --no-page {clips}/roundabout-*.mp4
    - dewarp_speed.py {clips}/roundabout-ne.mp4 --seconds 20
    - dewarp_stream.py {clips}/roundabout-nw.mp4
  home-assistant:
    - home_assistant.py {shared} environment
  start-up:
    - start_up.py {shared}/data/cameras/track-ne.jpg {clips}/roundabout-ne.mp4
  verbs:
    - verbs.py {shared} inputs
  large-data:
    - large_data.py data 80000
  raw-frame:
    - speed.py {peer} {nano} {warped} {real}/frames/ytb_000001.jpg
  feedback:
    - "{shared}/tools/score_teaching.py {clips} teaching"
    - feedback.py {shared} junction-1
    - feedback.py {shared} roundabout-nw
  road:
    - barreleye eval road {warped}
    - clips.py {shared} --only real model=road
    - clips.py {shared} --only real model=road view=upright
    - clips.py {shared} --only real model=road mount=ceiling effort=best
  components:
    - prompt_cost.py {warped}/train.json {nano}
    - deformable.py
    - barreleye export {v5} -o untrained.onnx
    - barreleye eval untrained.onnx {shared}/data/photos/val.json --view raw
    - exports.py {v5} {warped} exports float32 int8 --every 3
long:
  adapt:
    - barreleye adapt {clips}/[jr]*.mp4 --minutes 10 -o student
    - clips.py {shared} --only j,ro model=student
  fine-tuning:
    - barreleye train {warped} --init {nano} --minutes 20 -o run
    - barreleye eval run {warped}
    - ray_branch.py run/last.safetensors {warped}
    - exports.py run {warped} exports --every 3
    - few_frames.py {shared} 3
    - few_frames.py {shared} 6
    - few_frames.py {shared} 3 adapt --minutes 3
    - barreleye demo -o demo
  papers:
    - papers.py {shared} {student} tables
    - toy_grids.py {warped} toys
  parking:
    - barreleye train {warped} --model yolov5-n --init {v5} --minutes 20 -o baseline
    - barreleye eval baseline {warped}
    - barreleye train {warped} --model parking-n --init {v5} --minutes 20 -o run
    - barreleye eval run {warped}
    - exports.py run {warped} exports float32 half-rounded int8 --every 3
  soak:
    - serve_soak.py --minutes 60
