# Wang et al., 2017, on three sets of the UCR archive. Each is a folder with a _TRAIN and a _TEST file.
#
#   for set in GunPoint ItalyPowerDemand ArrowHead; do normlab datasets add $set --name ${set,,}; done
#   normlab submit examples/papers/fcn.yaml --wait
name: Wang's FCN
dataset: gunpoint
network:
  preset: {type: fcn}
resources: {threads: 1}
sweep:
  dataset: [gunpoint, italypowerdemand, arrowhead]
