//! Ways to load cleanly and compute nonsense, which shapes cannot show. Each becomes a question for
//! the user. `orientation` has those of square matrices.

mod explain;
mod norms;
mod rotary;

use super::{Fitting, Plan};

pub(super) fn find(fitting: Fitting<'_>, plan: &mut Plan) {
    let found = fitting.found(&plan.matches);
    rotary::check(fitting, &found, plan);
    norms::check(fitting, &found, plan);
    if !plan.fits() {
        plan.advice.extend(explain::faults(fitting, &found, plan));
    }
}
