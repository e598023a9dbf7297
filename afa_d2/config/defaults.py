"""Every config key that this project adds."""

import torch
from detectron2.config import CfgNode

# The format of checkpoints and stored configs.
FORMAT_VERSION = 2
META_ARCHITECTURE = "MultiScaleSegmentor"
# Name prefixes of the backbones that MODEL.BACKBONE.TRUNK applies to.
TIMM_BACKBONES = ("build_dla_", "build_afa_", "build_dilated_", "build_hrnet_")
# As MODEL.WEIGHTS: start training from the ImageNet weights of MODEL.BACKBONE.TRUNK.
IMAGENET_WEIGHTS = "afa://imagenet"


def add_afa_keys(cfg: CfgNode) -> None:
    """Add this project's keys. ``configs/base.yaml`` sets the values of Detectron2's keys."""
    # The format that the config was written for; base.yaml and saved configs state it.
    cfg.FORMAT_VERSION = 1

    cfg.MODEL.DEVICE = get_default_device()
    # What the model outputs: sem_seg, or boundary (the softmax probability of class 1 of 2).
    cfg.MODEL.TASK = "sem_seg"
    # auto, float32, bfloat16 or float16. auto selects 16 bits where the hardware has them.
    cfg.MODEL.PRECISION = "auto"
    # Outside the trunk: relu, or leaky_relu (slope 0.01) for the authors' InPlace-ABN models.
    cfg.MODEL.ACTIVATION = "relu"
    # If MODEL.WEIGHTS is a checkpoint, get_config takes the trunk, neck, head and input
    # normalisation from it, so that one option fine-tunes any model.
    cfg.MODEL.ARCHITECTURE_FROM_WEIGHTS = False
    # Recompute activations in the backward pass: less memory for more time.
    cfg.MODEL.ACTIVATION_CHECKPOINTING = False
    # Run the network through modeling.accelerate. False runs the unmodified modules.
    cfg.MODEL.ACCELERATE = True
    # Use torch.compile instead: from the first training iteration, or after 60 s of inference.
    cfg.MODEL.COMPILE = False

    # A timm model name: dla34, dla102x, dla169, resnet18.a1_in1k, ...
    cfg.MODEL.BACKBONE.TRUNK = "dla34"
    # A local copy of the trunk's timm weights, read instead of downloading them.
    cfg.MODEL.BACKBONE.TRUNK_FILE = ""
    # A plain vision transformer as TRUNK gives stride 16. The finer levels are then this trunk's.
    cfg.MODEL.BACKBONE.DETAIL_TRUNK = "resnet18.a1_in1k"
    cfg.MODEL.BACKBONE.DETAIL_TRUNK_FILE = ""
    # Such a transformer processes the image in equal windows of at most this size.
    cfg.MODEL.BACKBONE.WINDOW = 512
    # Freeze this many of TRUNK's first blocks, and the layers before them.
    cfg.MODEL.BACKBONE.FROZEN_BLOCKS = 0
    # Width of the first level of UNetEncoder and BPNetStem, which are not timm's.
    cfg.MODEL.BACKBONE.WIDTH = 64
    # Replaces the trunk's batch norms: SyncBN (over all ranks, on any device), BN, FrozenBN or
    # GN. MODEL.SEM_SEG_HEAD.NORM takes the same names.
    cfg.MODEL.BACKBONE.NORM = "SyncBN"

    cfg.MODEL.NECK = CfgNode()
    # AFANeck (DLA's aggregation), ChainNeck (one pass of it), FCNNeck, UNetNeck, HRNetNeck or
    # BPNetNeck.
    cfg.MODEL.NECK.NAME = "AFANeck"
    # Empty takes the head's norm or, in a backbone for other models, SyncBN.
    cfg.MODEL.NECK.NORM = ""
    # The binary fusion node: AFA, Linear, Gated, Guided, GuidedSum, AMA (add-multiply-add), or
    # one of Table 7's Swap, CA, CBAM and Both.
    cfg.MODEL.NECK.NODE = "AFA"
    # The fusion of the last feature maps of AFANeck, UNetNeck and HRNetNeck: authors (their code's
    # form of multiple feature fusion), paper (Eq. 5) or none.
    cfg.MODEL.NECK.MULTIPLE_FUSION = "authors"
    # Width of the nodes' spatial attention. 0 takes that of the fused maps.
    cfg.MODEL.NECK.ATTENTION_WIDTH = 0
    # Widths of AFANeck's levels, finest first, without the deepest; empty keeps the trunk's.
    # FCNNeck takes one.
    cfg.MODEL.NECK.WIDTHS = []
    # The norm inside channel attention: none (the paper's Eq. 2) or batch (the authors').
    cfg.MODEL.NECK.CHANNEL_NORM = "none"
    # BPNetNeck's number of stages, and the dropout on its output.
    cfg.MODEL.NECK.STAGES = 3
    cfg.MODEL.NECK.DROPOUT = 0.1

    cfg.MODEL.SEM_SEG_HEAD.DROPOUT = 0.05
    # Of ConvHead's one convolution, which CONVS_DIM 0 leaves out.
    cfg.MODEL.SEM_SEG_HEAD.KERNEL_SIZE = 3
    # ConvHead's factor on its logits. AFA nodes attenuate the features, and without it a short
    # schedule ends before the classifier's weights have grown to compensate.
    cfg.MODEL.SEM_SEG_HEAD.LOGIT_SCALE = 1.0
    # Width of a 3×3 convolution in each auxiliary head. With 0 they are bare classifiers.
    cfg.MODEL.SEM_SEG_HEAD.AUX_CONVS_DIM = 0

    cfg.MODEL.SCALE_FUSION = CfgNode()
    # ScaleSpaceRendering, NormalisedRendering, HierarchicalAttention (HMA), or Average.
    cfg.MODEL.SCALE_FUSION.NAME = "ScaleSpaceRendering"
    # Width of the density network. 0 takes the head's, MODEL.SEM_SEG_HEAD.CONVS_DIM.
    cfg.MODEL.SCALE_FUSION.WIDTH = 0
    # Image scales fused in training.
    cfg.MODEL.SCALE_FUSION.TRAIN_SCALES = [0.5, 1.0]

    # Weights of the loss terms; 0 leaves a term out.
    cfg.MODEL.LOSS = CfgNode()
    cfg.MODEL.LOSS.BCE = 0.5  # binary cross-entropy of the output
    cfg.MODEL.LOSS.RMI = 0.5  # region mutual information of the output
    cfg.MODEL.LOSS.CE = 0.0  # softmax cross-entropy of the output
    cfg.MODEL.LOSS.OHEM = 0.0  # the same, over the hard pixels alone
    cfg.MODEL.LOSS.DICE = 0.0  # soft Dice of the output, over the batch
    cfg.MODEL.LOSS.TEACHER = 0.0  # divergence from DISTILL.TEACHER's output
    cfg.MODEL.LOSS.FEATURES = 0.0  # cosine distance from its backbone's deepest features
    # Compute the losses on labels subsampled by this stride.
    cfg.MODEL.LOSS.STRIDE = 1
    # The loss of the three terms below: bce, ce, or main for the weighted sum of the first five.
    cfg.MODEL.LOSS.AUXILIARY = "bce"
    cfg.MODEL.LOSS.COARSE = 0.4  # the OCR head's coarse logits
    cfg.MODEL.LOSS.SCALE = 0.05  # each scale's logits
    cfg.MODEL.LOSS.LEVEL = 0.05  # the auxiliary head on each stage of the neck
    # For each stage, a factor on LEVEL. Empty means 1.
    cfg.MODEL.LOSS.LEVEL_FACTORS = []
    # For each class, the factor on its own pixels' positive term in every BCE. Empty means 1.
    cfg.MODEL.LOSS.POSITIVE_WEIGHTS = []
    # For each class, its weight in every softmax cross-entropy. Empty means 1.
    cfg.MODEL.LOSS.CLASS_WEIGHTS = []
    # Logit adjustment. Class weights bias predictions towards the weighted classes, so the softmax
    # losses add this multiple of log(CLASS_WEIGHTS) to the logits. 1 cancels the bias.
    cfg.MODEL.LOSS.WEIGHT_CORRECTION = 0.0

    # How an image reaches a size that the trunk's stride divides: pad, or stretch to a multiple of
    # 128 (64 in training) as the authors do. auto pads, unless the weights were trained stretched.
    cfg.INPUT.FIT = "auto"
    # For images other than 8-bit grey or RGB: each band's [low, high], rescaled to 0 and 255.
    # Empty takes them from the weights or, in a new run, measures them on the training data.
    cfg.INPUT.RANGES = []
    # Training images are scaled by a factor from this range before INPUT.CROP.SIZE is cut out.
    cfg.INPUT.SCALE_RANGE = [0.5, 2.0]
    # If not empty, the factor is one of these instead.
    cfg.INPUT.SCALE_CHOICES = []
    # They are rotated by a multiple of ROTATION_STEP degrees, up to ROTATION either way.
    cfg.INPUT.ROTATION = 10
    cfg.INPUT.ROTATION_STEP = 1.0
    # Brightness, contrast and saturation change by up to this fraction.
    cfg.INPUT.COLOR_JITTER = 0.25
    # The maximum hue shift, as a fraction of the color circle.
    cfg.INPUT.HUE_JITTER = 0.25

    # A dataset directory in any format of docs/own_data.md, or a manifest.
    cfg.DATASETS.FOLDER = ""
    # Datasets that are used only by class-uniform sampling, such as automatically labelled ones.
    cfg.DATASETS.EXTRA = ()

    cfg.DISTILL = CfgNode()
    # The teacher checkpoint for distillation, with the loss weight MODEL.LOSS.TEACHER.
    cfg.DISTILL.TEACHER = ""
    # A directory of unlabeled images and videos, which supplies up to half of the crops.
    cfg.DISTILL.UNLABELLED = ""
    # If the images total at most this many megapixels at the teacher's resolution, its outputs are
    # cached before training. Otherwise the teacher runs on half of the crops of each batch.
    cfg.DISTILL.MEGAPIXELS = 0.0

    # The kind of the DATALOADER.NUM_WORKERS workers: thread, process, or auto, which is process on
    # CUDA, where threads would compete with kernel launches for the GIL.
    cfg.DATALOADER.WORKER_TYPE = "auto"
    # Each rank caches up to this many gigabytes of decoded samples, which its workers share.
    cfg.DATALOADER.DECODED_GB = 0.0
    cfg.DATALOADER.CLASS_UNIFORM = CfgNode()
    # The fraction of each epoch that is cropped around class centroids, evenly over the classes.
    cfg.DATALOADER.CLASS_UNIFORM.FRACTION = 0.0
    # Each class has one centroid in each complete tile of this size that contains it.
    cfg.DATALOADER.CLASS_UNIFORM.TILE = 1024
    # The classes that DATASETS.EXTRA supplies. Empty means all.
    cfg.DATALOADER.CLASS_UNIFORM.EXTRA_CLASSES = []
    # The first epoch, counted from 0, without DATASETS.EXTRA. -1 keeps it to the end.
    cfg.DATALOADER.CLASS_UNIFORM.EXTRA_OFF_EPOCH = -1

    # SGD, AdamW, or Muon, which leaves all but the hidden convolutions to AdamW.
    cfg.SOLVER.OPTIMIZER = "SGD"
    # The backbone's learning rate multiplier.
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0
    # Layer-wise decay: each backbone block's learning rate relative to the next block's.
    cfg.SOLVER.LAYER_DECAY = 1.0
    # The learning rate multiplier of MODEL.BACKBONE.DETAIL_TRUNK.
    cfg.SOLVER.DETAIL_LR_FACTOR = 0.2
    # SOLVER.IMS_PER_BATCH is the batch over all GPUs; it is split into this many micro-batches.
    cfg.SOLVER.ACCUMULATION_STEPS = 1
    # WarmupPolyLR falls from BASE_LR to BASE_LR_END with this power,
    cfg.SOLVER.POLY_LR_POWER = 0.9
    cfg.SOLVER.BASE_LR_END = 0.0
    # in this many equal steps (the authors take one per epoch), or at every iteration if 0.
    cfg.SOLVER.POLY_LR_STAIRS = 0
    # Written by a run with --minutes, so that its config repeats its schedule: [iteration, estimate
    # of MAX_ITER] pairs. From each iteration on, the rest of the schedule is spread up to the
    # estimate. Warmup starts at the first iteration listed.
    cfg.SOLVER.MAX_ITER_ESTIMATES = []
    # How many numbered checkpoints stay on disk, beside the best and the final one. 0 keeps all.
    cfg.SOLVER.CHECKPOINTS_KEPT = 3

    # Image scales fused in prediction: any positive numbers, in any order.
    cfg.TEST.SCALES = [1.0]
    # Average with the prediction for the horizontally flipped image.
    cfg.TEST.FLIP = False
    # Larger images are predicted in tiles of at most this size. 0 derives it from the memory.
    cfg.TEST.TILE_SIZE = 0
    # Refine Cityscapes predictions with the SegFix offsets in the dataset's directory.
    cfg.TEST.SEGFIX = False
    # Average the output with that of a second checkpoint on a second dataset's images of the same
    # names, as for RGB and HHA. For --eval-only.
    cfg.TEST.PARTNER_WEIGHTS = ""
    cfg.TEST.PARTNER_DATASET = ""
    # If not empty, periodic validation uses these scales, no flip and no SegFix.
    cfg.TEST.PERIODIC_SCALES = []
    # Subset evaluation: eight times per run, score this many fixed crops of DATASETS.TEST[0].
    cfg.TEST.SPOT_WINDOWS = 0
    # If not 0, validation during training scores this many evenly spaced images.
    cfg.TEST.MOST_IMAGES = 0


def get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
