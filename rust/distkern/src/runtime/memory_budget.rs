//! Accounting of a call's memory against `max_memory`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::system_limits::get_usable_memory;
use crate::error::{Error, Result};

/// The default limit is at least this, so small calls never query the system.
const MIN_DEFAULT_LIMIT: usize = 64 << 20;

/// The memory budget of a call, or of one of its threads.
#[derive(Clone)]
pub(crate) struct MemoryBudget(Arc<BudgetAccount>);

struct BudgetAccount {
    /// The bytes reserved in this account and its descendants.
    reserved_bytes: AtomicUsize,
    scope: BudgetScope,
}

enum BudgetScope {
    /// The default `limit` is computed on first use.
    Call { limit: OnceLock<usize> },
    /// One of `thread_count` equal parts of what was available with `baseline_bytes` reserved.
    Thread { parent: MemoryBudget, baseline_bytes: usize, thread_count: usize },
}

/// Bytes that count toward the limit until this is dropped.
#[must_use]
pub(crate) struct MemoryReservation {
    budget: MemoryBudget,
    bytes: usize,
}

impl MemoryBudget {
    pub fn new(max_memory: Option<usize>) -> Self {
        let limit = max_memory.map_or_else(OnceLock::new, OnceLock::from);
        Self::from_scope(BudgetScope::Call { limit })
    }

    fn from_scope(scope: BudgetScope) -> Self {
        Self(Arc::new(BudgetAccount { reserved_bytes: AtomicUsize::new(0), scope }))
    }

    /// Equal parts of the available bytes, so that no thread's optional buffers starve another.
    pub(super) fn split_among_threads(&self, part_count: usize) -> Vec<Self> {
        let (baseline_bytes, sibling_count) = self.project_usage();
        let thread_count = sibling_count * part_count;
        let create_scope =
            || BudgetScope::Thread { parent: self.clone(), baseline_bytes, thread_count };
        (0..part_count).map(|_| Self::from_scope(create_scope())).collect()
    }

    /// The total bytes if every sibling thread reserves as much as this one, and the thread count.
    fn project_usage(&self) -> (usize, usize) {
        let reserved_bytes = self.0.reserved_bytes.load(Relaxed);
        match self.0.scope {
            BudgetScope::Call { .. } => (reserved_bytes, 1),
            BudgetScope::Thread { baseline_bytes, thread_count, .. } => {
                (baseline_bytes + reserved_bytes * thread_count, thread_count)
            }
        }
    }

    /// This account and its ancestors.
    fn iter_accounts(&self) -> impl Iterator<Item = &BudgetAccount> {
        std::iter::successors(Some(&*self.0), |account| match &account.scope {
            BudgetScope::Call { .. } => None,
            BudgetScope::Thread { parent, .. } => Some(&*parent.0),
        })
    }

    /// The limit, or a lower bound on it that is at least `needed`.
    fn resolve_limit(&self, needed: usize) -> usize {
        match &self.0.scope {
            BudgetScope::Thread { parent, .. } => parent.resolve_limit(needed),
            BudgetScope::Call { limit } if limit.get().is_none() && needed <= MIN_DEFAULT_LIMIT => {
                MIN_DEFAULT_LIMIT
            }
            BudgetScope::Call { limit } => *limit.get_or_init(|| {
                let half = usize::try_from(get_usable_memory() / 2).unwrap_or(usize::MAX);
                half.max(MIN_DEFAULT_LIMIT)
            }),
        }
    }

    pub(super) fn reserve_bytes(&self, bytes: usize) -> Result<MemoryReservation> {
        let root = self.iter_accounts().last().unwrap_or(&self.0);
        let needed = root.reserved_bytes.load(Relaxed).saturating_add(bytes);
        let limit = self.resolve_limit(needed);
        if needed > limit {
            return Err(Error::Memory { needed, limit });
        }
        for account in self.iter_accounts() {
            account.reserved_bytes.fetch_add(bytes, Relaxed);
        }
        Ok(MemoryReservation { budget: self.clone(), bytes })
    }

    pub(super) fn limit_to_available(&self, requested: usize, part_count: usize) -> usize {
        let (reserved_bytes, thread_count) = self.project_usage();
        let divisor = part_count * thread_count;
        let needed = requested.saturating_mul(divisor).saturating_add(reserved_bytes);
        requested.min(self.resolve_limit(needed).saturating_sub(reserved_bytes) / divisor)
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        for account in self.budget.iter_accounts() {
            account.reserved_bytes.fetch_sub(self.bytes, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_count_until_dropped() -> Result<()> {
        let call = MemoryBudget::new(Some(100));
        let call_reservation = call.reserve_bytes(20)?;
        let budgets = call.split_among_threads(2);
        let thread_reservation = budgets[0].reserve_bytes(30)?;
        assert_eq!([0, 1].map(|k| budgets[k].limit_to_available(100, 1)), [10, 40]);
        drop(budgets);
        assert_eq!(call.reserve_bytes(51).err(), Some(Error::Memory { needed: 101, limit: 100 }));
        drop((call_reservation, thread_reservation));
        assert_eq!(call.limit_to_available(1000, 1), 100);
        Ok(())
    }
}
