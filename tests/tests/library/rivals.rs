//! A checkpoint that holds a second set of the same weights.

use burn::prelude::*;
use pytorch_record::LoadArgs;
use pytorch_record_tests::*;

use crate::burn_models::{SmallNet, small_net};
use crate::in_memory;

fn source(name: &str) -> LoadArgs {
    in_memory(&format!("averages/{name}.pt"))
}

fn load(args: LoadArgs) -> pytorch_record::Result<SmallNet> {
    open(args).load_into(small_net(&Device::flex()))
}

#[track_caller]
fn assert_holds(net: &SmallNet, parameters_of: &str, statistics_of: &str) {
    let expected = |key: String| Expected::of("averages").tensors[&key].floats();
    assert_eq!(
        floats(net.3.weight.val().transpose()),
        expected(format!("{parameters_of}.3.weight"))
    );
    assert_eq!(
        floats(net.1.beta.val()),
        expected(format!("{parameters_of}.1.bias"))
    );
    assert_eq!(
        floats(net.1.running_var.value()),
        expected(format!("{statistics_of}.1.running_var"))
    );
}

#[test]
fn a_copy_is_a_rival_whatever_extras_it_has_and_one_call_chooses_it() {
    for (name, branch, statistics_of) in [
        ("averaged_model", "swa.module", "average"),
        ("ema_pytorch", "ema.ema_model", "average"),
        ("shadow_params", "ema.shadow_params", "model"),
        ("parameters_only", "ema", "model"),
        ("without_dots", "ema", "model"),
        ("in_optimizer", "optimizer_states.0.ema", "model"),
    ] {
        refused(
            load(source(name)),
            &[&format!(".with_top_level_key({branch:?})")],
        );
        assert_holds(
            &load(source(name).with_top_level_key(branch)).unwrap(),
            "average",
            statistics_of,
        );
        assert_holds(
            &load(source(name).with_top_level_key("model")).unwrap(),
            "model",
            "model",
        );
    }
}

#[test]
fn an_optimizers_moments_are_no_rival() {
    assert_holds(&load(source("moments")).unwrap(), "model", "model");
}
