title: Every method on office-caltech-mini
base: office-caltech-mini
common: {data.calibration: 0}  # Every image trains.
seeds: [0, 1]
figures: [final_accuracy, average_accuracy, forgetting, seconds, megabytes]
methods:
  finetune: {method.name: finetune}
  joint: {method.name: joint}
  closed-form: {method.name: closed-form}
  ewc: {method.name: ewc}
  lwf: {method.name: lwf, method.distillation_weight: 6}
  fedweit: {method.name: fedweit}
  target: {method.name: target}
  lander: {method.name: lander}
  can: {method.name: can}
  can-plus: {method.name: can-plus}
  cache: {method.name: cache}
  re-fed: {method.name: re-fed}
  sr-fdil: {method.name: sr-fdil}
  glfc: {method.name: glfc}
  fot: {method.name: fot}
  cfed: {method.name: cfed}
  mfcl: {method.name: mfcl}
  af-fcl: {method.name: af-fcl}
  fedcil: {method.name: fedcil}
  pfeddil: {method.name: pfeddil}
