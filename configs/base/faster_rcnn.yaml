# What both detectors share: Faster R-CNN with an FPN, on a ResNet with torchvision's conventions.
VERSION: 2
MODEL:
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {NAME: build_resnet_fpn_backbone}
  RESNETS: {STRIDE_IN_1X1: false}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, POOLER_RESOLUTION: 7}
INPUT:
  FORMAT: RGB
