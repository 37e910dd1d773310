//! Runs the model on a file of tensors, which are named as `forward`'s arguments in PyTorch.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use burn::prelude::*;
use burn::tensor::DType;
use pytorch_record::PyTorchFileRecorder;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = match &arguments[..] {
        [weights, inputs, outputs] => run(weights.as_ref(), inputs.as_ref(), outputs.as_ref()),
        _ => Err("the arguments are WEIGHTS INPUTS.safetensors OUTPUTS.safetensors".into()),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(weights: &Path, inputs: &Path, path: &Path) -> Result<(), Box<dyn Error>> {
    let device = Device::default();
    let inputs = PyTorchFileRecorder::load(inputs)?;
    let model = tiny_gpt::load(weights, &device)?;
    let output = model.forward(inputs.tensor("input_ids")?.to_tensor(&device)?);
    write([output.to_data()], path)
}

/// Names the tensors `0`, `1` and so on.
fn write(outputs: impl IntoIterator<Item = TensorData>, path: &Path) -> Result<(), Box<dyn Error>> {
    let portable = |data: TensorData| match data.dtype() {
        DType::Bool(_) => (Dtype::BOOL, data.convert::<u8>()),
        dtype if dtype.is_float() => (Dtype::F32, data.convert::<f32>()),
        _ => (Dtype::I64, data.convert::<i64>()),
    };
    let outputs: Vec<_> = outputs.into_iter().map(portable).collect();
    let mut views = Vec::new();
    for (number, (dtype, data)) in outputs.iter().enumerate() {
        views.push((
            number.to_string(),
            TensorView::new(*dtype, data.shape().to_vec(), data.as_bytes())?,
        ));
    }
    Ok(safetensors::serialize_to_file(views, None, path)?)
}
