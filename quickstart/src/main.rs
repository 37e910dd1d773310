//! Loads a small checkpoint into a Burn model, shows the debug print, and runs the model.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::{relu, sigmoid};
use pytorch_record::{LoadArgs, PyTorchFileRecorder};

/// Tells whether a point lies inside the unit circle.
#[derive(Module, Debug)]
struct Circle {
    hidden: Linear,
    output: Linear,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    std::env::set_current_dir(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/fixtures/quickstart"
    ))?;
    let device = Device::flex();
    let model = Circle {
        hidden: LinearConfig::new(2, 16).init(&device),
        output: LinearConfig::new(16, 1).init(&device),
    };

    let args = LoadArgs::new("circle.pt")
        .with_key_remap(r"^net\.0\.", "hidden.")
        .with_key_remap(r"^net\.2\.", "output.");
    let model = PyTorchFileRecorder::load(args.with_debug_print())?.load_into(model)?;

    for point in [[0.1, -0.2], [0.6, 0.6], [1.5, 0.3]] {
        let logit = model.output.forward(relu(
            model
                .hidden
                .forward(Tensor::<2>::from_data([point], &device)),
        ));
        println!(
            "{point:?} is inside the circle with probability {:.3}",
            sigmoid(logit).into_scalar::<f32>()
        );
    }
    Ok(())
}
