//! The memory and core limits of this process.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sysinfo::System;

/// Assumed where the system does not report its memory.
const FALLBACK_MEMORY: u64 = 4 << 30;

/// A positive value that is cached for one process, since a forked child may have other limits.
/// It holds no lock, which a fork could leave held.
struct ProcessCache(AtomicU64);

impl ProcessCache {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// A failed `query` is repeated by the next call.
    fn get_or_query(&self, query: impl FnOnce() -> Option<u32>) -> Option<u32> {
        let process_id = u64::from(std::process::id());
        let cached = self.0.load(Relaxed);
        if cached != 0 && cached >> 32 == process_id {
            return Some(cached as u32);
        }
        let value = query()?;
        self.0.store(process_id << 32 | u64::from(value), Relaxed);
        Some(value)
    }
}

pub(super) fn get_core_count() -> usize {
    static CORE_COUNT: ProcessCache = ProcessCache::new();
    let query = || std::thread::available_parallelism().ok()?.get().try_into().ok();
    CORE_COUNT.get_or_query(query).unwrap_or(1) as usize
}

/// The minimum of the machine's memory, its control groups' limits and the address space left.
pub(super) fn get_usable_memory() -> u64 {
    static INSTALLED_MEBIBYTES: ProcessCache = ProcessCache::new();
    let query = || (query_installed_memory()? >> 20).try_into().ok();
    let mebibytes = INSTALLED_MEBIBYTES.get_or_query(query);
    let installed = mebibytes.map_or(FALLBACK_MEMORY, |count| u64::from(count) << 20);
    query_free_address_space().map_or(installed, |free| free.min(installed))
}

/// `None` without `/proc`, or without a free file descriptor to read it.
fn query_installed_memory() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    // `cgroup_limits` panics if the total is unknown.
    let total = Some(system.total_memory()).filter(|&bytes| bytes > 0)?;
    let container = system.cgroup_limits().map(|limits| limits.total_memory);
    let limits = [Some(total), container, query_process_cgroup_limit()];
    limits.into_iter().flatten().filter(|&bytes| bytes > 0).min()
}

/// Batch schedulers set limits on a child cgroup, and sysinfo reads only the root cgroup.
fn query_process_cgroup_limit() -> Option<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let parse_limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let file = if controllers == "memory" { "memory.limit_in_bytes" } else { "memory.max" };
        let read_limit = |group: &std::path::Path| {
            let path = format!("/sys/fs/cgroup/{controllers}{}/{file}", group.display());
            std::fs::read_to_string(path).ok()?.trim().parse().ok()
        };
        std::path::Path::new(group).ancestors().filter_map(read_limit).min()
    };
    groups.lines().filter_map(parse_limit).min()
}

/// The bytes that remain under `ulimit -v`. Not cached, since a process may change that limit.
#[cfg(target_os = "linux")]
fn query_free_address_space() -> Option<u64> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::As).current?;
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages: u64 = sizes.split(' ').next()?.parse().unwrap_or(0);
    Some(limit.saturating_sub(pages * rustix::param::page_size() as u64))
}

/// Other systems do not enforce such a limit.
#[cfg(not(target_os = "linux"))]
fn query_free_address_space() -> Option<u64> {
    None
}
