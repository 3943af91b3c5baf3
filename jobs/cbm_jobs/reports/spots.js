// For a model with parts: marks each part on the picture, and shows its surroundings beside its concepts.

const CLOSE_UP = 0.25; // the side of a close-up, as a share of the picture's longer side
const closeUps = []; // for each row of concepts that has a part: that part's position, its canvas and its caption

// Return the element that stands beside the concepts of a part.
function createCloseUp(part) {
  const canvas = element("canvas", { width: 96, height: 96, role: "img", ariaLabel: `Where the model reads the ${part}` });
  const caption = element("small", { className: "bad" }, `${part} not visible`);
  closeUps.push({ at: model.parts.indexOf(part), canvas, caption });
  return element("span", { className: "close-up" }, canvas, caption);
}

// Mark the visible parts of the current image, and name the part of concept `j`.
function showSpots(j) {
  const picture = byId("picture");
  const { naturalWidth: width, naturalHeight: height } = picture;
  if (!current.spots || !picture.complete || !width) return;
  const scale = Math.min(picture.width / width, picture.height / height);
  Object.assign(byId("spots").style, { width: `${scale * width}px`, height: `${scale * height}px` });
  const marks = model.parts.flatMap((part, at) => {
    const [x, y, visible] = current.spots[at];
    return visible > 0.5 ? [markAt([x, y], part, part === model.concepts[j].part ? "" : "unnamed")] : [];
  });
  byId("spots").replaceChildren(...marks);
  const side = CLOSE_UP * Math.max(width, height);
  for (const { at, canvas, caption } of closeUps) {
    const [x, y, visible] = current.spots[at];
    const context = canvas.getContext("2d");
    context.clearRect(0, 0, canvas.width, canvas.height);
    context.drawImage(picture, x * width - side / 2, y * height - side / 2, side, side, 0, 0, canvas.width, canvas.height);
    canvas.hidden = visible <= 0.5;
    caption.hidden = !canvas.hidden;
  }
}
