// The pictures of the concepts: fills them in, searches them by name, and enlarges one when it is clicked.

{
  const urls = JSON.parse(byId("pictures").textContent);
  const cards = [...document.querySelectorAll(".extremes")];
  const simplified = (text) => text.toLowerCase().replaceAll(/[\s_:=]+/g, " ");

  function search(text) {
    const words = simplified(text).split(" ");
    for (const card of cards) {
      card.hidden = !words.every((word) => simplified(card.querySelector("h4").textContent).includes(word));
    }
    byId("no-concept").hidden = cards.some((card) => !card.hidden);
  }

  for (const button of document.querySelectorAll(".extremes button")) {
    const picture = button.querySelector("img");
    picture.src = urls[picture.dataset.picture];
    button.onclick = () => {
      Object.assign(byId("enlarged").querySelector("img"), { src: picture.src, alt: picture.alt });
      const concept = button.closest(".extremes").querySelector("h4").firstChild.textContent;
      byId("enlarged").querySelector("p").textContent = `${concept}, ${button.parentElement.className}: ${picture.alt}`;
      byId("enlarged").showModal();
    };
  }
  cards.forEach(enableArrowKeys);
  byId("enlarged").onclick = () => byId("enlarged").close();
  byId("search").oninput = ({ target }) => search(target.value);
  // A rule's link must reach a concept that the search has hidden.
  for (const link of document.querySelectorAll(".term a")) link.onclick = () => search((byId("search").value = ""));
}
