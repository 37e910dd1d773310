//! timm's ResNet-18.

use std::path::Path;

use anyhow::Result;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::relu;
use image::imageops::FilterType;
use pytorch_record::{LoadArgs, PyTorchFileRecorder, Trace};

pub const SOURCE: &str = "hf://timm/resnet18.a1_in1k";

const SIDE: u32 = 224;
const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

#[derive(Module, Debug)]
pub struct ResNet {
    stem: ConvNorm,
    pool: MaxPool2d,
    stages: Vec<Vec<Block>>,
    classifier: Linear,
}

#[derive(Module, Debug)]
struct Block {
    first: ConvNorm,
    second: ConvNorm,
    shortcut: Option<ConvNorm>,
}

#[derive(Module, Debug)]
struct ConvNorm {
    conv: Conv2d,
    norm: BatchNorm,
}

/// The source with the port's rules.
pub fn args(source: &str) -> LoadArgs {
    LoadArgs::new(source)
        .with_key_remap(r"^layer1\.", "stages.0.")
        .with_key_remap(r"^layer2\.", "stages.1.")
        .with_key_remap(r"^layer3\.", "stages.2.")
        .with_key_remap(r"^layer4\.", "stages.3.")
        .with_key_remap(
            r"^stages\.(\d+)\.0\.downsample\.0\.",
            "stages.${1}.0.shortcut.conv.",
        )
        .with_key_remap(
            r"^stages\.(\d+)\.0\.downsample\.1\.",
            "stages.${1}.0.shortcut.norm.",
        )
        .with_key_remap(
            r"^stages\.(\d+)\.(\d+)\.bn1\.",
            "stages.${1}.${2}.first.norm.",
        )
        .with_key_remap(
            r"^stages\.(\d+)\.(\d+)\.conv1\.",
            "stages.${1}.${2}.first.conv.",
        )
        .with_key_remap(
            r"^stages\.(\d+)\.(\d+)\.bn2\.",
            "stages.${1}.${2}.second.norm.",
        )
        .with_key_remap(
            r"^stages\.(\d+)\.(\d+)\.conv2\.",
            "stages.${1}.${2}.second.conv.",
        )
        .with_key_remap(r"^fc\.", "classifier.")
        .with_key_remap(r"^bn1\.", "stem.norm.")
        .with_key_remap(r"^conv1\.", "stem.conv.")
}

pub fn load(source: &str, device: &Device) -> Result<ResNet> {
    Ok(PyTorchFileRecorder::load(args(source))?.load_into(ResNet::new(device))?)
}

/// The middle square of an image, as a normalized batch of one.
pub fn read_image(path: &Path, device: &Device) -> Result<Tensor<4>> {
    let image = image::open(path)?
        .resize_to_fill(SIDE, SIDE, FilterType::CatmullRom)
        .into_rgb32f();
    let pixels = Tensor::<1>::from_data(image.as_raw().as_slice(), device).reshape([
        1,
        SIDE as usize,
        SIDE as usize,
        3,
    ]);
    let per_channel = |values| Tensor::<1>::from_data(values, device).unsqueeze();
    Ok(((pixels - per_channel(MEAN)) / per_channel(DEVIATION)).permute([0, 3, 1, 2]))
}

impl ResNet {
    pub fn new(device: &Device) -> Self {
        let stage = |(inputs, outputs)| {
            vec![
                Block::new(inputs, outputs, device),
                Block::new(outputs, outputs, device),
            ]
        };
        Self {
            stem: ConvNorm::new([3, 64], 7, 2, device),
            pool: MaxPool2dConfig::new([3, 3])
                .with_strides([2, 2])
                .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1))
                .init(),
            stages: [(64, 64), (64, 128), (128, 256), (256, 512)]
                .map(stage)
                .into(),
            classifier: LinearConfig::new(512, 1000).init(device),
        }
    }

    /// The logit of each ImageNet class.
    pub fn forward(&self, images: Tensor<4>, trace: &Trace) -> Tensor<2> {
        let mut x = trace.check(
            "maxpool",
            self.pool.forward(relu(self.stem.forward(images))),
        );
        for (stage, number) in self.stages.iter().zip(1..) {
            x = trace.check(
                format_args!("layer{number}"),
                stage.iter().fold(x, |x, block| block.forward(x)),
            );
        }
        trace.check(
            "fc",
            self.classifier.forward(x.mean_dims(&[2, 3]).flatten(1, 3)),
        )
    }
}

impl Block {
    fn new(inputs: usize, outputs: usize, device: &Device) -> Self {
        let stride = outputs / inputs;
        Self {
            first: ConvNorm::new([inputs, outputs], 3, stride, device),
            second: ConvNorm::new([outputs, outputs], 3, 1, device),
            shortcut: (stride > 1).then(|| ConvNorm::new([inputs, outputs], 1, stride, device)),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let residual = self.second.forward(relu(self.first.forward(x.clone())));
        relu(
            residual
                + self
                    .shortcut
                    .iter()
                    .fold(x, |x, shortcut| shortcut.forward(x)),
        )
    }
}

impl ConvNorm {
    fn new(channels: [usize; 2], kernel: usize, stride: usize, device: &Device) -> Self {
        let padding = PaddingConfig2d::Explicit(kernel / 2, kernel / 2, kernel / 2, kernel / 2);
        let conv = Conv2dConfig::new(channels, [kernel; 2])
            .with_stride([stride; 2])
            .with_padding(padding)
            .with_bias(false);
        Self {
            conv: conv.init(device),
            norm: BatchNormConfig::new(channels[1]).init(device),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        self.norm.forward(self.conv.forward(x))
    }
}
