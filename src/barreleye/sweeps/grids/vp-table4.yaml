title: "Visual prompting, Table 4: training time by padding"
recipe: paper-vp
axes:
  padding:
    0: {prompt: none}
    30: {prompt: "frame:30"}
    50: {prompt: "frame:50"}
    70: {prompt: "frame:70"}
set: {tuning: pt}
metrics: [seconds, prompt_parameters]
published:
  seconds: [
    29055, 29297, 29344, 29423,
  ]
  prompt_parameters: [
    0, 190000, 310000, 410000,
  ]
