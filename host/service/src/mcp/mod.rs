//! One sandbox as tools, for a client of the Model Context Protocol on standard input and output.

mod tools;

use std::sync::{Arc, Mutex};

use keiki_audit::Log;
use keiki_sandbox::{Home, Options, Snapshot, Template};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio::sync::oneshot;

use self::tools::Place;
use crate::error::Reply;
use crate::keeper::{Books, Handle, Roster, Trail};
use crate::lock;
use crate::{Error, Result, token};

/// As for `keiki run`.
const TENANT: &str = "local";
const INSTRUCTIONS: &str = "These tools work in a private Linux machine, which keeps its variables, \
    processes and files between calls. Relative paths start in its workspace. It has no network \
    beyond what its owner has admitted; a denial names the rule to ask the owner for.";
const RESTARTED: &str = "keiki: the sandbox had died, and this is a new one";

#[derive(Clone)]
struct Server(Arc<Shared>);

struct Shared {
    snapshot: Snapshot,
    template: String,
    options: Options,
    books: Arc<Books>,
    place: Place,
    live: Mutex<Option<(Handle, Trail)>>,
}

/// Serves a clone of `snapshot`, which is that of `template`, until the client leaves or
/// `await_stop` returns.
pub fn serve_mcp(
    home: &Home,
    template: &Template,
    snapshot: Snapshot,
    options: Options,
    await_stop: impl FnOnce() + Send + 'static,
) -> Result<()> {
    let own = options
        .workspace_from
        .as_deref()
        .or(template.directory().filter(|_| options.workspace.is_none()));
    let directory = options
        .workspace_path
        .as_deref()
        .or(own)
        .unwrap_or("/workspace".as_ref());
    let place = Place {
        directory: directory.into(),
        user: template.user().into(),
    };
    let books = Arc::new(Books {
        log: Log::open(&home.audit())?,
        tracing: None,
    });
    let server = Server(Arc::new(Shared {
        snapshot,
        template: template.name().into(),
        options,
        books,
        place,
        live: Mutex::default(),
    }));
    server.0.sandbox()?;
    let (post, stopped) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        await_stop();
        post.send(())
    })?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let served = runtime.block_on(async {
        let serving = async {
            let running = server
                .clone()
                .serve((tokio::io::stdin(), tokio::io::stdout()))
                .await;
            let running = running
                .map_err(|why| Error::Invalid(format!("the client did not begin: {why}")))?;
            Ok(running
                .waiting()
                .await
                .map(drop)
                .map_err(std::io::Error::from)?)
        };
        tokio::select! {
            served = serving => served,
            _ = stopped => Ok(()),
        }
    });
    // A thread may be waiting for standard input.
    runtime.shutdown_background();
    if let Some((handle, trail)) = lock(&server.0.live).take() {
        handle.end();
        trail.note_step("ended");
    }
    served
}

impl Shared {
    /// Also returns whether it takes the place of one that has died.
    fn sandbox(&self) -> Result<(Handle, bool)> {
        let mut live = lock(&self.live);
        match &*live {
            Some((handle, _)) if handle.is_alive() => return Ok((handle.clone(), false)),
            Some((_, trail)) => trail.note_step("lost"),
            None => {}
        }
        let (trail, mut options) = (
            Trail::new(&self.books, TENANT, &token::random::<10>()?),
            self.options.clone(),
        );
        options.network.observer = Some(trail.observer());
        let sandbox = self.snapshot.spawn(&options)?;
        let start = keiki_audit::sandbox_start(&self.template, None, &options, &sandbox.policy());
        let handle = Handle::start(sandbox, Roster::default(), trail.clone())?;
        trail.note("", "sandbox", &start);
        Ok((handle.clone(), live.replace((handle, trail)).is_some()))
    }

    async fn call(self: Arc<Self>, request: CallToolRequestParams) -> Reply<CallToolResult> {
        let this = self.clone();
        let found = tokio::task::spawn_blocking(move || this.sandbox()).await;
        let (handle, is_new) = found.map_err(std::io::Error::from)??;
        let arguments = request.arguments.unwrap_or_default().into();
        let answer = tools::call(&handle, &self.place, &request.name, arguments).await;
        let mut result =
            answer.unwrap_or_else(|it| CallToolResult::error(vec![ContentBlock::text(it.message)]));
        result
            .content
            .splice(..0, is_new.then(|| ContentBlock::text(RESTARTED)));
        Ok(result)
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("keiki", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> std::result::Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::all()))
    }

    /// Cancelling a call interrupts its job.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> std::result::Result<CallToolResponse, ErrorData> {
        match context
            .ct
            .run_until_cancelled(self.0.clone().call(request))
            .await
        {
            Some(Ok(result)) => Ok(result.into()),
            Some(Err(refusal)) => Err(ErrorData::internal_error(refusal.message, None)),
            None => Err(ErrorData::internal_error("the call was cancelled", None)),
        }
    }
}
