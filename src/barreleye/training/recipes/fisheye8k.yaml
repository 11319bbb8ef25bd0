# FishEye8K, the data of the AI City challenge: boxes only, and many small objects.
# Its YOLO labels have only numbers; on its COCO and VOC labels the rules do nothing.
rename: [0=bus, 1=bike, 2=car, 3=pedestrian, 4=truck]
head: box
view: raw
image_size: 1280
augment: {crop: 640}
