cameras:
- name: street
  source: street.mp4
  size: [320, 240]
  lines:
    road:
    - [160, 150]
    - [160, 20]
    unused:
    - [5, 5]
    - [300, 5]
  zones:
    west:
    - [60, 40]
    - [120, 40]
    - [120, 140]
    - [60, 140]
    east:
    - [200, 40]
    - [280, 40]
    - [280, 140]
    - [200, 140]
    curb: &id001
    - [40, 170]
    - [100, 170]
    - [100, 225]
    - [40, 225]
  bays:
    P1: *id001
    P2:
    - [220, 170]
    - [280, 170]
    - [280, 225]
    - [220, 225]
  alerts:
  - {line: road, direction: out}
  - {zone: curb, capacity: 0}
sites:
  town:
    entrances: [road]
