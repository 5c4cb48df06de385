"""Every setting that ISMT adds to Detectron2's, or gives another default."""

import logging
import warnings

from detectron2.config import CfgNode, get_cfg

# Harmless noise from Detectron2: a traceback when iopath's telemetry fails, and a warning from making anchors.
logging.getLogger("iopath").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")


def default_config() -> CfgNode:
    """Detectron2's defaults and ours. The ISMT values are the paper's (section 4.2)."""
    cfg = get_cfg()
    cfg.SEED = 0
    cfg.MODEL.META_ARCHITECTURE = "InteractiveRCNN"
    cfg.MODEL.PROPOSAL_GENERATOR.NAME = "BatchedRPN"
    # "auto" is CUDA if present, else the CPU.
    cfg.MODEL.DEVICE = "auto"
    # Filled in from the data, as is ROI_HEADS.NUM_CLASSES, so that a model file carries its classes.
    cfg.MODEL.CLASS_NAMES = []
    cfg.MODEL.CATEGORY_IDS = []
    # Fit a new FPN's first layers to the scale of a pretrained backbone's features, on a few labeled images.
    cfg.MODEL.FPN.CALIBRATE = False
    # "auto", "fp32", "bf16" or "fp16". Boxes, scores, weights and the memory are always fp32.
    cfg.MODEL.PRECISION = "auto"

    # Like TRAIN and TEST, a tuple of registered names or of paths. Any labels in these sets are ignored.
    cfg.DATASETS.UNLABELED = ()
    # Keep the labels of one STAC fold of TRAIN. Its other images join the unlabeled ones.
    cfg.DATASETS.LABELED_PERCENT = 100.0
    cfg.DATASETS.FOLD = 1
    # With no TEST set, test on this share of the labeled images instead of training on them.
    cfg.DATASETS.HOLD_OUT = 0.0
    # Where the images of annotation files are, if not where their tool puts them.
    cfg.DATASETS.IMAGE_ROOT = ""

    # Images without an object are background, and are trained on.
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False
    # Loader processes for each training process; -1 chooses from the device and the cores.
    cfg.DATALOADER.NUM_WORKERS = -1

    # What changes the colours of a student's view: "none", "jitter", "strong" (jitter, grey, blur and erasing),
    # or "half_strong" (strong for half of the images).
    cfg.INPUT.LABELED_COLOR = "none"
    cfg.INPUT.UNLABELED_COLOR = "jitter"
    # Zoom each student's view by a factor in this range, cropping what outgrows the training size.
    cfg.INPUT.SCALE_JITTER = (1.0, 1.0)
    # Flip and zoom the teachers' view differently at each visit, so that the memory fuses several views.
    cfg.INPUT.VARY_TEACHER_VIEW = False
    # The share of unlabeled views that are blended with a second image, whose labels come from the memory.
    cfg.INPUT.MIXUP = 0.0

    # "SGD", "AdamW" or "SOAP".
    cfg.SOLVER.OPTIMIZER = "SGD"
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0
    # The last share of MAX_ITER, over which the rate falls linearly towards zero.
    cfg.SOLVER.DECAY_SHARE = 0.0
    cfg.SOLVER.STEPS = ()
    # Clipping, if enabled, is by the norm of all gradients together.
    cfg.SOLVER.CLIP_GRADIENTS.CLIP_TYPE = "norm"
    # Unlabeled images a step, over all processes. IMS_PER_BATCH counts the labeled ones.
    cfg.SOLVER.UNLABELED_IMS_PER_BATCH = 16
    # Split each process's share of a step into this many passes, to save device memory.
    cfg.SOLVER.MICRO_BATCHES = 1
    # Resumable checkpoints to keep. The burn-in, best and final models are kept besides.
    cfg.SOLVER.CHECKPOINTS_KEPT = 2

    # Images in one pass of the teachers: in evaluation, in filling the memory, and in a step.
    cfg.TEST.IMS_PER_BATCH = 8

    cfg.ISMT = CfgNode()
    # What reports call the run; by default, the config file's name.
    cfg.ISMT.NAME = ""
    # Registered ROI heads. Student k learns from teacher k + 1, and the last from the first, which is tested.
    cfg.ISMT.HEADS = ["FCROIHeads", "ConvROIHeads"]
    # The first steps, which are supervised. They count towards SOLVER.MAX_ITER.
    cfg.ISMT.BURN_IN_ITERS = 20000
    # Turn the config into its supervised twin: after burn-in, labeled images take the unlabeled ones' places,
    # and their augmentation.
    cfg.ISMT.SUPERVISED_TWIN = False
    # η: the score that a pseudo box needs.
    cfg.ISMT.SCORE_THRESHOLD = 0.9
    # Above 0, each class has its own threshold, no lower than η, that passes this multiple of its boxes per
    # labeled image. Empty images count on neither side.
    cfg.ISMT.BOX_RATE = 0.0
    # Every student learns the mean of all the teachers' memories, instead of the next teacher's.
    cfg.ISMT.CONSENSUS = False
    # Regions on a stored box that fails its threshold learn that box's score. Otherwise they are background.
    cfg.ISMT.TEACH_DOUBTS = False
    # An image with no box above this score may be empty. It has no pseudo boxes, and its doubts are lowered. A step
    # teaches as many such views as views with pseudo boxes, at most. At 0, a view with no pseudo box gives no loss.
    cfg.ISMT.EMPTY_BELOW = 0.0
    # γ in Equation 5.
    cfg.ISMT.UNLABELED_WEIGHT = 2.0
    # Whether students learn the positions of pseudo boxes, as in Equation 3, or only their classes.
    cfg.ISMT.REGRESS_PSEUDO_BOXES = True
    # α in Equation 4. At 0 a teacher is its student, without DropBlock.
    cfg.ISMT.EMA_DECAY = 0.99
    # Average the backbone, FPN and RPN too. Otherwise the teachers use the student's.
    cfg.ISMT.EMA_WHOLE_MODEL = False
    # How detections meet the memory: "nms" (Equation 2), "average" (matched boxes are averaged and unmatched ones
    # fade), "latest" (no fusion) or "fixed" (STAC: the labels made after burn-in never change).
    cfg.ISMT.FUSION = "nms"
    cfg.ISMT.FUSION_IOU = 0.5
    # The share of pooled features that DropBlock drops, and the side of a block.
    cfg.ISMT.DROPBLOCK_RATE = 0.3
    cfg.ISMT.DROPBLOCK_SIZE = 3
    # Above 0, the ROI heads classify with focal loss of this exponent.
    cfg.ISMT.FOCAL_GAMMA = 0.0
    # Teach the RPN to score an anchor by the IoU that its proposal reaches, instead of 1.
    cfg.ISMT.RPN_LEARNS_IOU = False
    # Every class's box regressor learns from the objects of all classes.
    cfg.ISMT.SHARE_REGRESSION = False
    # If OUTPUT_DIR holds a run, use OUTPUT_DIR-2, OUTPUT_DIR-3 and so on instead of stopping.
    cfg.ISMT.NUMBER_OUTPUT_DIR = False
    return cfg
