title: The survey's benchmark, Table XII
note: The survey's final accuracy is the mean of its last ten rounds. It does not name its optimiser or augmentation. It scores Tiny-ImageNet by top-10.
base: survey-cifar100
seeds: [0, 1]
figures: [final_accuracy, last_rounds_accuracy, average_accuracy, final_top_k_accuracy]
methods:
  FedAvg: {method.name: cache}
  Re-Fed: {method.name: re-fed}
  FedCIL: {method.name: fedcil}
  GLFC: {method.name: glfc}
  FOT: {method.name: fot}
  FedWeIT: {method.name: fedweit}
  CFeD: {method.name: cfed}
  TARGET: {method.name: target}
  AF-FCL: {method.name: af-fcl}
  MFCL: {method.name: mfcl}
  pFedDIL: {method.name: pfeddil}
  SR-FDIL: {method.name: sr-fdil}
  CAN: {method.name: can}
settings:
  CIFAR-10: {base: survey-cifar10}
  CIFAR-100: {base: survey-cifar100}
  Tiny-ImageNet: {base: survey-tiny-imagenet}
  Digit-10: {base: survey-digit10}
  Office-31: {base: survey-office31}
  Office-Caltech-10: {base: survey-office-caltech10}
published:
  final_accuracy:
    FedAvg: [36.68, 27.15, null, 68.12, 48.97, 55.41]
    Re-Fed: [38.08, 32.95, null, 67.85, 50.11, 59.16]
    FedCIL: [37.96, 30.88, null, 68.17, 49.15, 57.80]
    GLFC: [38.43, 33.17, null, 68.12, 48.97, 55.41]
    FOT: [40.18, 36.15, null, 68.54, 49.12, 60.30]
    FedWeIT: [37.96, 35.84, null, 69.71, 51.49, 58.53]
    CFeD: [38.19, 32.69, null, 66.89, 46.44, 54.11]
    TARGET: [37.68, 33.15, null, 67.19, 47.51, 55.72]
    AF-FCL: [39.23, 34.16, null, 68.08, 48.22, 58.81]
    MFCL: [41.26, 34.32, null, 66.33, 47.69, 56.67]
    pFedDIL: [37.52, 34.30, null, 71.40, 53.73, 63.13]
    SR-FDIL: [37.98, 32.78, null, 69.86, 52.50, 60.92]
  average_accuracy:
    FedAvg: [59.17, 41.36, null, 80.34, 56.29, 57.61]
    Re-Fed: [59.02, 42.50, null, 79.85, 57.46, 60.01]
    FedCIL: [58.30, 42.16, null, 80.02, 56.78, 59.13]
    GLFC: [60.03, 43.28, null, 80.34, 56.29, 57.61]
    FOT: [61.41, 43.14, null, 79.70, 56.17, 60.76]
    FedWeIT: [59.89, 44.20, null, 80.91, 57.83, 59.72]
    CFeD: [60.42, 40.30, null, 77.58, 53.29, 55.75]
    TARGET: [58.12, 41.05, null, 76.32, 54.82, 58.23]
    AF-FCL: [59.78, 41.94, null, 78.65, 57.13, 60.36]
    MFCL: [62.04, 42.79, null, 75.79, 55.24, 55.12]
    pFedDIL: [57.29, 41.96, null, 83.80, 58.49, 63.71]
    SR-FDIL: [58.84, 41.55, null, 81.97, 59.21, 63.29]
