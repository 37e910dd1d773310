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

#[test]
fn branches_that_are_left_untried_might_be_rivals() {
    const COUNT: usize = 1500;
    let [wanted, stray] = [0, 1].map(|offset| build::view("Float", offset, &[1], &[1]));
    let names: Vec<_> = (0..COUNT).map(|number| format!("w{number}")).collect();
    // Only the first branch fits, and the others each hold a wanted key beside a stray one.
    let branch = |number: usize| match number {
        0 => build::dict(&[(&names[0], &wanted)]),
        _ => build::dict(&[(&names[number], &wanted), ("stray", &stray)]),
    };
    let branches: Vec<_> = (0..COUNT)
        .map(|number| (format!("b{number}"), branch(number)))
        .collect();
    let items: Vec<_> = branches
        .iter()
        .map(|(name, branch)| (&**name, &**branch))
        .collect();
    let source = || {
        LoadArgs::from_bytes(build::torch_zip(
            &build::dict(&items),
            &[0, 0, 0, 0, 0, 0, 128, 63],
        ))
        .with_allow_missing("")
    };
    let target = open(build::shapes(names.iter().map(|name| (name, [1]))));

    let report = open(source()).check_against(&target);
    assert!(!report.fits());
    assert_mentions(
        &report.to_string(),
        &["too many branches", "with_top_level_key"],
    );
    assert!(
        open(source().with_top_level_key("b0"))
            .check_against(&target)
            .fits()
    );
}
