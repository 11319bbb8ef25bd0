title: "Parking, Table 3: each part added in turn"
recipe: paper-parking
set: {model: yolov5-s}
axes:
  model:
    YOLOv5: {}
    + DCNC3: {deformable: true}
    + attention: {deformable: true, coordinate_attention: true}
    + slim neck: {deformable: true, coordinate_attention: true, slim_neck: true}
    + EIoU and focal loss: {model: parking-s}
metrics: [box.ap50, box.precision, box.recall, parameters, milliseconds]
published:  # on the authors' private data; they do not say which rows have the new losses
  box.ap50: [0.9140, 0.9376, 0.9385, 0.9490, null]
  box.precision: [0.8939, 0.9051, 0.9170, 0.9198, null]
  box.recall: [0.8499, 0.8635, 0.8718, 0.8940, null]
