//! The threads that share the work, where the system lets any start.

use std::error::Error;
use std::sync::LazyLock;

use rayon::ThreadPoolBuilder;

/// Must come before any use of rayon, which panics if it cannot start its threads. This thread
/// then becomes a pool of its own, and does all the work.
pub fn start() {
    static HAS_POOL: LazyLock<bool> = LazyLock::new(|| {
        // A pool that exists already is an error too, but one without a cause.
        let refusal = ThreadPoolBuilder::new().build_global().err();
        refusal.is_none_or(|refusal| refusal.source().is_none())
    });
    if rayon::current_thread_index().is_none() && !*HAS_POOL {
        let alone = ThreadPoolBuilder::new().num_threads(1).use_current_thread();
        // The thread stays in the pool for good, so the pool must too.
        std::mem::forget(alone.build());
    }
}
