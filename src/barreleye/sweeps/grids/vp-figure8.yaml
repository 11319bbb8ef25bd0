title: "Visual prompting, Figure 8: boxes against 24 points"
recipe: paper-vp
axes:
  shape:
    box: {head: box}
    24 points: {head: polar}
  backbone:
    Darknet53: {model: darknet53}
    ResNet50: {model: resnet50}
    VGG19: {model: vgg19}
    Swin-T: {model: swin-t}
    Swin-S: {model: swin-s}
special:  # both arms get the same prompt
  ResNet50: {prompt: "frame:50"}
  VGG19: {prompt: "frame:30"}
notes:
  ResNet50: full width, with DETR's COCO weights; the paper's has half the width
  VGG19: ImageNet weights; the paper's are from COCO
metrics: [box.paper_miou, box.mean_iou, box.ap50]
published:
  box.paper_miou: [
    0.3791, null, null, 0.3021, 0.3235,
    0.5904, 0.5811, 0.6050, 0.5038, 0.5082,
  ]
