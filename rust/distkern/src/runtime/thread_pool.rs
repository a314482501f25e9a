//! Parallel execution on the calling thread and a fork-safe thread pool.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError, channel};
use std::sync::{Mutex, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::context::{ExecutionContext, MIN_PARALLEL_COST_NS};
use super::progress::POLL_INTERVAL;
use crate::error::{Error, Result};

/// How long to spin before blocking; pool threads usually finish within one task.
const SPIN_TIMEOUT: Duration = Duration::from_micros(300);

thread_local! {
    /// A pool for each calling thread needs no lock that a fork could leave held, and no call waits
    /// for another's tasks.
    static POOL: RefCell<Option<ProcessPool>> = const { RefCell::new(None) };
}

struct ProcessPool {
    process_id: u32,
    pool: Rc<ThreadPool>,
}

impl Drop for ProcessPool {
    fn drop(&mut self) {
        if self.process_id != std::process::id() {
            // A forked child has the pool but not its threads, so it must not signal them.
            std::mem::forget(Rc::clone(&self.pool));
        }
    }
}

fn get_pool(thread_count: usize) -> Result<Rc<ThreadPool>> {
    POOL.with_borrow_mut(|slot| {
        let process_id = std::process::id();
        if let Some(cached) = slot
            && cached.process_id == process_id
            && cached.pool.current_num_threads() == thread_count
        {
            return Ok(Rc::clone(&cached.pool));
        }
        let builder = ThreadPoolBuilder::new().num_threads(thread_count);
        let pool = builder.thread_name(|i| format!("distkern-{i}")).build();
        let pool = Rc::new(pool.map_err(|error| Error::System(format!("threads: {error}")))?);
        *slot = Some(ProcessPool { process_id, pool: Rc::clone(&pool) });
        Ok(pool)
    })
}

impl ExecutionContext<'_> {
    pub fn worker_count(&self) -> usize {
        self.worker_count
    }

    pub fn with_max_threads(&self, max_threads: usize) -> Self {
        Self { max_threads, ..*self }
    }

    fn for_single_thread(&self, on_calling_thread: bool) -> Self {
        Self { worker_count: 1, on_calling_thread, ..*self }
    }

    /// Runs `task` on every item and returns the results in order. `cost_ns` is a rough estimate of
    /// the single-threaded time.
    pub fn map_parallel<I, T: Send>(
        &self,
        items: I,
        cost_ns: f64,
        task: impl Fn(&ExecutionContext, I::Item) -> Result<T> + Sync,
    ) -> Result<Vec<T>>
    where
        I: IntoIterator<IntoIter: Send>,
    {
        self.map_with_scratch(items, cost_ns, || Ok(()), |ctx, (), item| task(ctx, item))
    }

    /// Like [`Self::map_parallel`], with scratch space from one call of `create_scratch` per
    /// thread.
    pub fn map_with_scratch<I, S, T: Send>(
        &self,
        items: I,
        cost_ns: f64,
        create_scratch: impl Fn() -> Result<S> + Sync,
        task: impl Fn(&ExecutionContext, &mut S, I::Item) -> Result<T> + Sync,
    ) -> Result<Vec<T>>
    where
        I: IntoIterator<IntoIter: Send>,
    {
        let items = items.into_iter();
        let max_threads = items.size_hint().1.unwrap_or(usize::MAX).min(self.max_threads);
        let is_cheap = cost_ns < self.min_parallel_cost_ns;
        let thread_count = if is_cheap { 1 } else { self.worker_count.min(max_threads) };
        let queue = Mutex::new(Some(items.enumerate()));
        // The lock is held for less time than a blocked thread takes to wake up.
        let lock_queue = || loop {
            match queue.try_lock() {
                Ok(guard) => break guard,
                Err(TryLockError::Poisoned(guard)) => break guard.into_inner(),
                Err(TryLockError::WouldBlock) => std::thread::yield_now(),
            }
        };
        let finished = Mutex::new(Vec::new());
        let run_worker = |ctx: &ExecutionContext| {
            let take_item = || lock_queue().as_mut()?.next();
            let mut results = Vec::new();
            let mut scratch = None;
            while let Some((index, item)) = take_item() {
                let scratch = match &mut scratch {
                    Some(scratch) => scratch,
                    None => scratch.insert(create_scratch()?),
                };
                let result = ctx.check_cancelled().and_then(|()| task(ctx, scratch, item));
                if result.is_err() {
                    *lock_queue() = None;
                }
                results.push((index, result));
            }
            finished.lock().unwrap_or_else(PoisonError::into_inner).append(&mut results);
            Ok(())
        };
        self.run_on_threads(thread_count, &run_worker)?;
        // Results are ordered, so that the reported error does not depend on timing.
        let mut results = finished.into_inner().unwrap_or_else(PoisonError::into_inner);
        // Cycle sort: a library sort, instantiated for each caller, would be a tenth of the code.
        for index in 0..results.len() {
            while results[index].0 != index {
                let target = results[index].0;
                results.swap(index, target);
            }
        }
        results.into_iter().map(|(_, result)| result).collect()
    }

    fn run_on_threads(
        &self,
        thread_count: usize,
        run_worker: &(dyn Fn(&ExecutionContext) -> Result<()> + Sync),
    ) -> Result<()> {
        if thread_count <= 1 {
            return run_worker(self);
        }
        let budgets = self.budget.split_among_threads(thread_count);
        get_pool(self.worker_count() - 1)?.in_place_scope(|scope| {
            let (sender, receiver) = channel();
            for (sender, budget) in std::iter::repeat_n(sender, thread_count - 1).zip(&budgets[1..])
            {
                let ctx = ExecutionContext { budget, ..self.for_single_thread(false) };
                scope.spawn(move |_| drop(sender.send(run_worker(&ctx))));
            }
            let ctx = self.for_single_thread(self.on_calling_thread);
            let main_result = run_worker(&ExecutionContext { budget: &budgets[0], ..ctx });
            std::iter::from_fn(|| self.receive_polling(&receiver)).fold(main_result, Result::and)
        })
    }

    /// Runs `background_task`, which takes about `cost_ns`, on a pool thread and `main_task` on
    /// this one. Cheaper steps of `main_task` stay on this thread, so as not to wait for the busy
    /// one.
    pub fn join_tasks<A: Send, B>(
        &self,
        cost_ns: f64,
        background_task: impl FnOnce(&ExecutionContext) -> Result<A> + Send,
        main_task: impl FnOnce(&ExecutionContext) -> Result<B>,
    ) -> Result<(A, B)> {
        if cost_ns < MIN_PARALLEL_COST_NS || self.worker_count() == 1 {
            let main_result = main_task(self)?;
            return Ok((background_task(self)?, main_result));
        }
        get_pool(self.worker_count() - 1)?.in_place_scope(|scope| {
            let (sender, receiver) = channel();
            let ctx = self.for_single_thread(false);
            scope.spawn(move |_| drop(sender.send(background_task(&ctx))));
            let main_result = main_task(&Self { min_parallel_cost_ns: cost_ns, ..*self });
            Ok((self.receive_polling(&receiver).unwrap_or(Err(Error::Cancelled))?, main_result?))
        })
    }

    /// The next message, polling the monitor while it waits; `None` once every sender is dropped.
    fn receive_polling<T>(&self, receiver: &Receiver<T>) -> Option<T> {
        let start = Instant::now();
        while start.elapsed() < SPIN_TIMEOUT {
            match receiver.try_recv() {
                Err(TryRecvError::Empty) => std::thread::yield_now(),
                other => return other.ok(),
            }
        }
        loop {
            match receiver.recv_timeout(POLL_INTERVAL / 2) {
                // A cancellation is returned through the pool threads' results.
                Err(RecvTimeoutError::Timeout) => drop(self.check_cancelled()),
                other => return other.ok(),
            }
        }
    }
}
