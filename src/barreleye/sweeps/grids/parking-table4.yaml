title: "Parking, Table 4: on WoodScape"
recipe: paper-parking
axes:
  model: [yolov5-s, parking-s]
metrics: [box.ap50, box.precision, box.recall, parameters, milliseconds]
published:
  box.ap50: [0.8520, 0.8603]
  box.precision: [0.8310, 0.8351]
  box.recall: [0.7660, 0.7756]
