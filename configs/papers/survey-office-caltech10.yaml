# The survey's benchmark on Office-Caltech-10.
base: survey-office31
data: {source: folders, path: data/office-caltech-10}
tasks: {domains: [amazon, caltech, webcam, dslr]}
federation: {sites: 8, participation: 0.5}
training: {rounds: 40, epochs: 15}
by_method:
  joint: {training: {rounds: 160}}
