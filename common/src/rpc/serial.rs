//! An HTTP/2 connection that carries one request at a time, and has no buffers in between.
//!
//! h2's codec reads and writes the frames, but is made anew whenever there are some. For that, nothing of a codec may
//! outlast it: HPACK's tables are off in both directions, and it is handed no byte beyond the frame it asks for.

use bytes::{Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt, stream};
use h2::frame::{self, Data, Frame, Headers, Ping, Pseudo, Settings, StreamId, WindowUpdate};
use h2::{Codec, Reason};
use http_body_util::StreamBody;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use tokio_util::io::StreamReader;
use tonic::Status;

use super::{LARGEST_HEADERS, STREAM_WINDOW, Socket};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const LARGEST_FRAME: u32 = STREAM_WINDOW;
/// Most responses take one read of this size.
const READ_BYTES: usize = 2 << 10;

/// The most that HTTP/2 allows. It is granted once, and the connection is retired when half of it may have been used.
const RECEIVE_WINDOW: u32 = i32::MAX as u32;
/// What a frame may take from that window beyond its data. Counting it also keeps the streams' ids from running out.
const LARGEST_PADDING: usize = 256;

type Part = Result<http_body::Frame<Bytes>, Status>;
pub(super) type WholeResponse = http::Response<StreamBody<stream::Iter<std::vec::IntoIter<Part>>>>;

pub(super) struct SerialConnection {
    frames: FramedRead<ReadHalf<Box<dyn Socket>>, LengthDelimitedCodec>,
    writer: WriteHalf<Box<dyn Socket>>,
    state: State,
}

/// All that outlasts an exchange.
struct State {
    next_stream: u32,
    /// How many more bytes of data the peer takes on the connection.
    send_window: i64,
    /// How many it takes on a new stream.
    initial_stream_window: i64,
    received: usize,
    is_closing: bool,
}

/// One request and its response, as a function of the frames that arrive.
struct Exchange<'a> {
    connection: &'a mut State,
    stream: StreamId,
    /// What the peer has added to the stream's initial window.
    granted: i64,
    unsent: Option<Bytes>,
    head: Option<http::Response<()>>,
    body: BytesMut,
    trailers: Option<http::HeaderMap>,
    has_ended: bool,
}

impl SerialConnection {
    pub async fn over(socket: Box<dyn Socket>) -> Result<Self, h2::Error> {
        let mut settings = Settings::default();
        settings.set_header_table_size(Some(0));
        settings.set_enable_push(false);
        settings.set_initial_window_size(Some(RECEIVE_WINDOW));
        settings.set_max_frame_size(Some(LARGEST_FRAME));
        let mut opening = BytesMut::from(PREFACE);
        settings.encode(&mut opening);
        WindowUpdate::new(StreamId::ZERO, RECEIVE_WINDOW - frame::DEFAULT_INITIAL_WINDOW_SIZE).encode(&mut opening);
        let (reader, mut writer) = tokio::io::split(socket);
        writer.write_all(&opening).await.map_err(h2::SendError::from)?;

        let whole_frames = LengthDelimitedCodec::builder()
            .length_field_length(3)
            .length_adjustment(frame::HEADER_LEN as isize)
            .num_skip(0)
            .max_frame_length(LARGEST_FRAME as usize)
            .new_codec();
        let window = frame::DEFAULT_INITIAL_WINDOW_SIZE.into();
        Ok(Self {
            frames: FramedRead::with_capacity(reader, whole_frames, 0),
            writer,
            state: State {
                next_stream: 1,
                send_window: window,
                initial_stream_window: window,
                received: 0,
                is_closing: false,
            },
        })
    }

    pub fn is_reusable(&self) -> bool {
        !self.state.is_closing && self.state.received < RECEIVE_WINDOW as usize / 2
    }

    /// The request's body must fit one frame. The response's is cut off soon after `limit` bytes. If this fails or is
    /// dropped, the connection is of no further use.
    pub async fn exchange(&mut self, request: http::Request<Bytes>, limit: usize) -> Result<WholeResponse, h2::Error> {
        let (head, body) = request.into_parts();
        let mut exchange = Exchange::new(&mut self.state, body);
        self.frames.read_buffer_mut().reserve(READ_BYTES);
        let mut socket = tokio::io::join(StreamReader::new(&mut self.frames), &mut self.writer);

        let mut codec = codec_on(&mut socket);
        let pseudo = Pseudo::request(head.method, head.uri, None);
        codec.feed(Headers::new(exchange.stream, pseudo, head.headers).into()).await?;
        exchange.send(&mut codec).await?;
        // Many connections wait at once, so they wait without a codec's buffers.
        drop(codec);
        socket.fill_buf().await.map_err(h2::SendError::from)?;

        let mut codec = codec_on(&mut socket);
        while !exchange.has_ended && exchange.body.len() <= limit.saturating_add(READ_BYTES) {
            let hung_up = || h2::proto::Error::from(std::io::ErrorKind::UnexpectedEof);
            if let Some(answer) = exchange.on_frame(codec.next().await.ok_or_else(hung_up)??)? {
                codec.feed(answer).await?;
            }
            exchange.send(&mut codec).await?;
        }
        drop(codec);
        let unread = self.frames.read_buffer_mut();
        *unread = BytesMut::from(&unread[..]);
        exchange.into_response()
    }
}

fn codec_on<S: Socket>(socket: S) -> Codec<S, Bytes> {
    let mut codec = Codec::with_max_recv_frame_size(socket, LARGEST_FRAME as usize);
    codec.set_send_header_table_size(0);
    codec.set_max_recv_header_list_size(LARGEST_HEADERS as usize);
    codec
}

impl<'a> Exchange<'a> {
    fn new(connection: &'a mut State, request: Bytes) -> Self {
        let stream = StreamId::from(connection.next_stream);
        connection.next_stream += 2;
        let (unsent, body) = (Some(request), BytesMut::new());
        Self { connection, stream, granted: 0, unsent, head: None, body, trailers: None, has_ended: false }
    }

    /// Writes what the codec holds, and the request's body once both windows have room for it.
    async fn send(&mut self, codec: &mut Codec<impl Socket, Bytes>) -> Result<(), h2::SendError> {
        let room = self.connection.send_window.min(self.connection.initial_stream_window + self.granted);
        if let Some(body) = self.unsent.take_if(|body| body.len() as i64 <= room) {
            self.connection.send_window -= body.len() as i64;
            let mut data = Data::new(self.stream, body);
            data.set_end_stream(true);
            codec.feed(data.into()).await?;
        }
        SinkExt::flush(codec).await
    }

    /// Returns the frame that the peer is owed for it.
    fn on_frame(&mut self, frame: Frame) -> Result<Option<Frame>, h2::Error> {
        self.connection.received += LARGEST_PADDING;
        match frame {
            Frame::Headers(headers) if headers.stream_id() == self.stream => {
                self.has_ended = headers.is_end_stream();
                let (pseudo, fields) = headers.into_parts();
                if self.head.is_some() {
                    self.trailers = Some(fields);
                } else {
                    let head = self.head.insert(http::Response::new(()));
                    *head.status_mut() = pseudo.status.ok_or(Reason::PROTOCOL_ERROR)?;
                    *head.headers_mut() = fields;
                }
            }
            Frame::Data(data) if data.stream_id() == self.stream => {
                self.has_ended = data.is_end_stream();
                self.connection.received += data.payload().len();
                self.body.extend_from_slice(data.payload());
            }
            Frame::Reset(reset) if reset.stream_id() == self.stream => return Err(reset.reason().into()),
            Frame::GoAway(notice) if notice.last_stream_id() < self.stream => return Err(notice.reason().into()),
            Frame::GoAway(_) => self.connection.is_closing = true,
            Frame::WindowUpdate(update) if update.stream_id().is_zero() => {
                self.connection.send_window += i64::from(update.size_increment());
            }
            Frame::WindowUpdate(update) if update.stream_id() == self.stream => {
                self.granted += i64::from(update.size_increment());
            }
            Frame::Settings(settings) if !settings.is_ack() => {
                if let Some(window) = settings.initial_window_size() {
                    self.connection.initial_stream_window = window.into();
                }
                return Ok(Some(Settings::ack().into()));
            }
            Frame::Ping(ping) if !ping.is_ack() => return Ok(Some(Ping::pong(ping.into_payload()).into())),
            _ => {}
        }
        // No peer that keeps to the protocol sends this much, and the limit keeps the sums above from overflowing.
        if self.connection.received > RECEIVE_WINDOW as usize {
            return Err(Reason::FLOW_CONTROL_ERROR.into());
        }
        Ok(None)
    }

    fn into_response(self) -> Result<WholeResponse, h2::Error> {
        // A stream that is still open in either direction would count against the peer's limits.
        self.connection.is_closing |= !self.has_ended || self.unsent.is_some();
        let parts = [Some(http_body::Frame::data(self.body.freeze())), self.trailers.map(http_body::Frame::trailers)];
        let body = StreamBody::new(stream::iter(Vec::from_iter(parts.into_iter().flatten().map(Ok))));
        Ok(self.head.ok_or(Reason::PROTOCOL_ERROR)?.map(|()| body))
    }
}
