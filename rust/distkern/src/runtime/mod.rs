//! The resources of a call: threads, memory, instruction set, progress and cancellation.

mod aligned_buffer;
mod context;
mod memory_budget;
mod progress;
mod system_limits;
mod thread_pool;

pub(crate) use aligned_buffer::AlignedBuffer;
pub(crate) use context::ExecutionContext;
pub(crate) use memory_budget::{MemoryBudget, MemoryReservation};
pub(crate) use progress::ProgressState;
pub use progress::{Monitor, Progress, Stage};
