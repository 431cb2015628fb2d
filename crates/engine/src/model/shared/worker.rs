//! The thread that owns the scheduler: it takes orders, steps, and hands out events.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use headspan_generate::{Event, Request, RequestId, Scheduler, Update};

use super::Board;
use crate::model::{Error, RankedModel, Result};

/// How often an idle engine looks whether its ranks are alive.
const IDLE_CHECK: Duration = Duration::from_millis(250);

pub(super) type Sink = Box<dyn FnMut(Result<Event>) + Send>;

pub(super) enum Order {
    Submit { ticket: u64, request: Request, sink: Sink },
    Cancel { ticket: u64 },
    Close,
}

struct Client {
    ticket: u64,
    sink: Sink,
}

pub(super) struct Worker {
    scheduler: Scheduler<RankedModel>,
    orders: Receiver<Order>,
    board: Arc<Board>,
    clients: HashMap<RequestId, Client>,
}

impl Worker {
    pub(super) fn new(
        scheduler: Scheduler<RankedModel>,
        orders: Receiver<Order>,
        board: Arc<Board>,
    ) -> Self {
        Self { scheduler, orders, board, clients: HashMap::new() }
    }

    /// Serves until it is closed or a rank fails, and then tells every client.
    pub(super) fn run(mut self) -> Result<()> {
        let served = self.serve();
        self.board.lock().has_ended = true;
        let unread = self.orders.try_iter().filter_map(|order| match order {
            Order::Submit { sink, .. } => Some(sink),
            Order::Cancel { .. } | Order::Close => None,
        });
        for mut sink in self.clients.drain().map(|(_, client)| client.sink).chain(unread) {
            let reason = served.as_ref().err().map(Error::to_string);
            sink(Err(reason.map_or(Error::Ended, |reason| Error::Failed { reason })));
        }
        served?;
        self.scheduler.clear()?.end()
    }

    fn serve(&mut self) -> Result<()> {
        loop {
            let patience = if self.scheduler.is_idle() { IDLE_CHECK } else { Duration::ZERO };
            let first = self.orders.recv_timeout(patience).ok();
            let orders: Vec<_> = first.into_iter().chain(self.orders.try_iter()).collect();
            let (mut arrived, mut closes) = (0, false);
            for order in orders {
                match order {
                    Order::Submit { ticket, request, sink } => {
                        arrived += request.results();
                        self.submit(request, Client { ticket, sink });
                    }
                    Order::Cancel { ticket } => self.cancel(ticket),
                    Order::Close => closes = true,
                }
            }
            self.publish(arrived);
            if closes {
                return Ok(());
            } else if self.scheduler.model().has_ended() {
                return self.scheduler.clear()?.end().and(Err(Error::Ended));
            }
            let updates = self.scheduler.step()?;
            // Whoever has seen an event then sees statistics that count it.
            self.publish(0);
            updates.into_iter().for_each(|update| self.deliver(update));
        }
    }

    fn submit(&mut self, request: Request, mut client: Client) {
        match self.scheduler.submit(request) {
            Ok(id) => drop(self.clients.insert(id, client)),
            Err(refusal) => (client.sink)(Err(refusal.into())),
        }
    }

    fn cancel(&mut self, ticket: u64) {
        for (id, _) in self.clients.extract_if(|_, client| client.ticket == ticket) {
            self.scheduler.cancel(id);
        }
    }

    fn deliver(&mut self, Update { request, event, is_last, .. }: Update) {
        if let Some(client) = self.clients.get_mut(&request) {
            (client.sink)(event.map_err(Error::from));
        }
        if is_last {
            self.clients.remove(&request);
        }
    }

    fn publish(&self, arrived: usize) {
        let (statistics, mut state) = (self.scheduler.statistics(), self.board.lock());
        state.statistics = statistics;
        state.in_transit -= arrived;
    }
}

impl Drop for Worker {
    /// Also after a sink has panicked.
    fn drop(&mut self) {
        self.board.lock().has_ended = true;
    }
}
